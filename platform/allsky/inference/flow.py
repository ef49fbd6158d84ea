"""Optical flow, and moving frames along it, as an operational nowcast does."""

from itertools import pairwise

import cv2
import numpy as np

# Flow is measured only where there is texture, and spread from there over this share of the image.
_SPREAD_SHARE = 1 / 6


def flow_per_frame(frames: np.ndarray, offsets: list[int]) -> np.ndarray:
    """(y, x, 2): the mean motion per frame of the store, from gap-free (frame, y, x)."""
    grey = (frames - frames.min()) * (255 / max(np.ptp(frames), 1e-6))
    total = np.zeros((*frames.shape[1:], 3), np.float32)
    for (early, late), (start, end) in zip(pairwise(grey), pairwise(offsets), strict=True):
        flow = cv2.calcOpticalFlowFarneback(
            late, early, np.zeros((*late.shape, 2), np.float32), 0.5, 3, 21, 3, 7, 1.5, 0
        )
        texture = np.hypot(*np.gradient(cv2.GaussianBlur(late, (0, 0), 1.5)))[..., None]
        total += np.dstack([-flow / (end - start) * texture, texture])
    spread = cv2.GaussianBlur(total, (0, 0), _SPREAD_SHARE * len(total)) + 0.05 * total.mean((0, 1))
    return spread[..., :2] / (spread[..., 2:] + 1e-6)


def advect(image: np.ndarray, flow: np.ndarray, frames: int) -> np.ndarray:
    """The image so many frames later, or earlier. What flows in repeats the edge."""
    rows, columns = np.indices(image.shape, np.float32) - frames * flow.transpose(2, 0, 1)[::-1]
    return cv2.remap(image, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
