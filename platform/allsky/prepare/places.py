"""Where on Earth each pixel of a stored chip lies."""

from collections.abc import Mapping

import numpy as np

from allsky.channels import ABI
from allsky.prepare.track import degrees_of, unit_vectors
from allsky.sources.abi import FixedGrid
from allsky.store.composites import PX_PER_DEGREE
from allsky.store.layout import TIE_PX
from allsky.store.packing import CHIP_PX
from allsky.store.splits import COMPOSITE_GRID

_TENTHS_IN_A_CIRCLE = 3600
_ALL_PX = np.arange(CHIP_PX)
_FROM_TIES = np.array([np.interp(_ALL_PX, TIE_PX, tie) for tie in np.eye(len(TIE_PX))]).T


class Placer:
    """For the chips of one store. A chip is given as its own value of each coordinate."""

    def __init__(self, channels: tuple[str, ...]) -> None:
        self._is_abi = channels == ABI
        self._disks: dict[int, FixedGrid] = {}

    def __call__(self, chip: Mapping[str, np.ndarray], pixels: np.ndarray = _ALL_PX) -> np.ndarray:
        """Longitude and latitude (2, y, x) of those rows and columns, or NaN if unknown."""
        grid = int(chip["grid"])
        rows, columns = np.meshgrid(
            chip["block_row"] * CHIP_PX + pixels,
            chip["block_column"] * CHIP_PX + pixels,
            indexing="ij",
        )
        if "tie_lat" in chip and np.isfinite(chip["tie_lat"]).any():
            return _between_ties(chip["tie_lon"], chip["tie_lat"], pixels)
        if grid == COMPOSITE_GRID:
            return np.array(
                [(columns + 0.5) / PX_PER_DEGREE - 180, 90 - (rows + 0.5) / PX_PER_DEGREE]
            )
        if self._is_abi and 0 <= grid < _TENTHS_IN_A_CIRCLE:
            return np.array(
                self._disks.setdefault(grid, FixedGrid(grid / 10)).lon_lat(rows, columns)
            )
        return np.full((2, *rows.shape), np.nan)


def _between_ties(lon: np.ndarray, lat: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """NaN unless the ties lie smoothly, which they do not at the limb, or where scans overlap."""
    ties, weights = unit_vectors(lon, lat), _FROM_TIES[pixels]
    for axis in (0, 1):
        steps = np.diff(ties, axis=axis).swapaxes(0, axis) / np.diff(TIE_PX)[:, None, None]
        bends = np.linalg.norm(np.diff(steps, axis=0), axis=-1) * TIE_PX[1]
        if not (bends <= np.linalg.norm(steps[1:], axis=-1)).all():  # by at most a pixel
            return np.full((2, len(pixels), len(pixels)), np.nan)
    return np.array(degrees_of(np.einsum("yi,ijk,xj->yxk", weights, ties, weights, optimize=True)))
