"""Decoding and augmenting on the device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allsky.models.sizes import Architecture, EncoderSize
from allsky.objectives.base import to_device
from allsky.schedule import uniform
from allsky.store import packing
from allsky.store.record import Encoding

_CROP_TRIES = 10
_MAX_ASPECT = 4 / 3


def decode(counts: np.ndarray, device: torch.device, encoding: Encoding = packing.CHIPS) -> Tensor:
    """Stored numbers to float32 physical values, with NaN for missing pixels."""
    values = to_device(counts, device).float()
    missing = values == encoding.fill_value
    return values.mul_(encoding.scale).add_(encoding.offset).masked_fill_(missing, torch.nan)


def drop_path_draws(size: Architecture, keys: np.ndarray, device: torch.device) -> Tensor | None:
    """(sample, branch): what decides drop path, in an encoder that has any."""
    if not (isinstance(size, EncoderSize) and size.drop_path):
        return None
    return to_device(uniform(keys, "drop", 2 * sum(size.depths)).astype(np.float32), device)


def flip_and_turn(images: Tensor, keys: np.ndarray) -> Tensor:
    """Give each of (B, C, y, x) one of the square's eight symmetries."""
    coins = to_device(uniform(keys, "turn", 3) < 0.5, images.device)[:, :, None, None, None]
    images = torch.where(coins[:, 0], images.flip(-1), images)
    images = torch.where(coins[:, 1], images.flip(-2), images)
    return torch.where(coins[:, 2], images.mT, images)


def crop_boxes(keys: np.ndarray, min_area: float) -> np.ndarray:
    """(sample, 4): top, left, height and width of a random crop, in whole pixels.

    As in the paper, the first of ten tries that fits is used, or else the whole chip.
    """
    side = packing.CHIP_PX
    area = side**2 * (min_area + (1 - min_area) * uniform(keys, "area", _CROP_TRIES))
    aspect = _MAX_ASPECT ** (2 * uniform(keys, "aspect", _CROP_TRIES) - 1)
    tries = np.rint(np.sqrt([area / aspect, area * aspect])).clip(min=1)
    tries = np.pad(tries, ((0, 0), (0, 0), (0, 1)), constant_values=side)
    sizes = tries[:, np.arange(len(keys)), (tries <= side).all(axis=0).argmax(axis=1)].T
    corners = np.floor(uniform(keys, "corner", 2) * (side - sizes + 1))
    return np.hstack([corners, sizes]).astype(np.float32)


def resized_crop(images: Tensor, boxes: Tensor) -> Tensor:
    """Stretch each box over its whole image, bicubically. What touches a NaN becomes NaN."""
    side = images.shape[-1]
    centres = (torch.arange(side, device=images.device) + 0.5) / side
    rows, columns = ((boxes[:, :2, None] + boxes[:, 2:, None] * centres) * 2 / side - 1).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=-1)
    return F.grid_sample(images, grid, "bicubic", "border", align_corners=False)
