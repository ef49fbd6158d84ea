"""Scores of cloud curtains (sample, profile, height), in the manner of `metrics.labels`."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from allsky.metrics.labels import iou

LOW_TOP_KM = 3.0
_BAND_EDGES_KM = (0, 2, 4, 6, 8, 10, 12, 20)
_KINDS = ("low_cloud", "multi_layer")
_MEASURES = ("top", "base", "thickness")


def _clouds(truth: np.ndarray, told: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where there is cloud, truly and as told. Bins without a label have none."""
    return truth > 0, (told.argmax(1) > 0) & np.isfinite(truth)


def _overlap(truth: np.ndarray, told: np.ndarray) -> np.ndarray:
    true, found = _clouds(truth, told)
    return np.stack([true & found, true, found], axis=1)


def height_sums(truth: np.ndarray, told: np.ndarray) -> np.ndarray:
    """(sample, 3, height)"""
    return _overlap(truth, told).sum(2)


def height_scores(totals: np.ndarray, heights_km: Sequence[float]) -> dict[str, np.ndarray]:
    heights = np.array(heights_km)
    return {
        f"iou_{low}_to_{high}_km": iou(totals[..., (heights >= low) & (heights < high)].sum(-1))
        for low, high in pairwise(_BAND_EDGES_KM)
    }


def kind_sums(truth: np.ndarray, told: np.ndarray, heights_km: Sequence[float]) -> np.ndarray:
    """(sample, 3, kind): over profiles whose true cloud is all low, or has two layers or more."""
    true = truth > 0
    layers = (np.diff(true.astype(int), prepend=0) == 1).sum(-1)
    low = (layers > 0) & ~true[..., np.array(heights_km) > LOW_TOP_KM].any(-1)
    return _overlap(truth, told).sum(3) @ np.stack([low, layers > 1], axis=-1).astype(int)


def kind_scores(totals: np.ndarray) -> dict[str, np.ndarray]:
    return {f"iou_{kind}": iou(totals[..., place]) for place, kind in enumerate(_KINDS)}


def extent_sums(truth: np.ndarray, told: np.ndarray) -> np.ndarray:
    """(sample, 3, measure): over profiles that both find cloudy, the count, and the error in bins
    and its size. Thickness leaves out the gaps between layers."""

    def measures(cloud: np.ndarray) -> np.ndarray:
        return np.stack([-cloud[..., ::-1].argmax(-1), cloud.argmax(-1), cloud.sum(-1)], axis=-1)

    true, found = _clouds(truth, told)
    both, error = np.expand_dims(true.any(-1) & found.any(-1), -1), measures(found) - measures(true)
    return np.stack([(both * part).sum(1) for part in (np.ones_like(error), error, abs(error))], 1)


def extent_scores(totals: np.ndarray, bin_km: float) -> dict[str, np.ndarray]:
    return {
        f"{measure}_{name}_km": bin_km * totals[:, row, place] / totals[:, 0, place]
        for place, measure in enumerate(_MEASURES)
        for row, name in ((2, "mae"), (1, "bias"))
    }
