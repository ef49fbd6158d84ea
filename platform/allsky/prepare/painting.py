"""Putting rasters' and points' labels on the pixels of a chip."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from allsky.prepare.label_codes import Codes, consensus
from allsky.prepare.track import PixelFinder, unit_vectors
from allsky.sources.label_rasters import Image, Raster
from allsky.store.packing import CHIP_PX

_STRIP_PIXELS = 1 << 22
_MOST_SAMPLES_ACROSS = 8
_WHOLE_EARTH = 2.0


class Cap(NamedTuple):
    """A part of the unit sphere: whatever is within a straight distance of a point."""

    centre: np.ndarray
    radius: float

    @classmethod
    def around(cls, lon: np.ndarray, lat: np.ndarray) -> "Cap":
        """A lattice of positions, with a margin as wide as its widest step."""
        points = unit_vectors(lon, lat)
        if np.isnan(points).any():  # it reaches the limb
            return cls(np.zeros(3), _WHOLE_EARTH)
        centre = points[len(points) // 2, points.shape[1] // 2]
        offsets = (points - centre, np.diff(points, axis=0), np.diff(points, axis=1))
        return cls(centre, sum(np.linalg.norm(offset, axis=-1).max() for offset in offsets))


class Painted(NamedTuple):
    labels: np.ndarray
    """(y, x), with NaN where unlabelled."""
    splits: frozenset[int] = frozenset()
    """Those that the user gave these labels."""


@dataclass(frozen=True)
class RasterLabels:
    rasters: Sequence[Raster]
    caps: Sequence[Cap]
    codes: Codes

    @cached_property
    def _open(self) -> dict[int, tuple[ExitStack, Image]]:
        return {}

    @cached_property
    def _centres_and_radii(self) -> list[np.ndarray]:
        return [np.array(part) for part in zip(*self.caps, strict=True)]

    def near(self, cap: Cap) -> np.ndarray:
        centres, radii = self._centres_and_radii
        return np.flatnonzero(np.linalg.norm(centres - cap.centre, axis=1) <= radii + cap.radius)

    def paint(
        self, lon: np.ndarray, lat: np.ndarray, near: np.ndarray, gaps: np.ndarray
    ) -> Painted:
        """Tiles of one time fill each other's holes. A later choice never fills an earlier's."""
        labels, covered, used = np.full(lon.shape, np.nan), np.zeros(lon.shape, bool), set()
        for gap in np.unique(gaps):
            wanted = ~covered & np.isfinite(lon)
            for number in near[gaps == gap] if wanted.any() else ():
                found, inside = self._sample(number, lon, lat)
                labels = np.where(wanted & np.isnan(labels), found, labels)
                covered |= inside
                used.add(number)
        self.close(keeping=used)
        return Painted(labels)

    def close(self, keeping: set[int] | None = None) -> None:
        for number in self._open.keys() - (keeping or set()):
            self._open.pop(number)[0].close()

    def _sample(
        self, number: int, lon: np.ndarray, lat: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nearest pixel's label, or the mean of a quantity whose pixels are smaller."""
        if number not in self._open:
            image = (stack := ExitStack()).enter_context(self.rasters[number].open())
            pixels = image.pixels or PixelFinder(*image.lon_lat(*np.indices(image.shape)))
            self._open[number] = stack, Image(image.shape, image.read, image.lon_lat, pixels)
        image = self._open[number][1]
        assert image.pixels
        places = np.array(image.pixels(lon, lat))
        places = places[:, None] if self.codes.classes else _spread(places)
        rows, columns = np.floor(places + 0.5)
        inside = (rows >= 0) & (rows < image.shape[0]) & (columns >= 0) & (columns < image.shape[1])
        found = np.full(rows.shape, np.nan)
        values = _gather(image, rows[inside].astype(int), columns[inside].astype(int))
        found[inside] = self.codes.of_pixels(values, self.rasters[number].file)
        known = np.isfinite(found).sum(axis=0)
        means = np.nansum(found, axis=0) / np.where(2 * known >= len(found), known, np.nan)
        return means, 2 * inside.sum(axis=0) > len(found)


def _spread(places: np.ndarray) -> np.ndarray:
    """(2, sample, y, x): about one sample for each raster pixel that a chip's pixel covers."""
    shifts = []
    for axis in (1, 2):
        steps = np.diff(places, axis=axis).reshape(2, -1)
        steps = steps[:, np.isfinite(steps).all(axis=0)]
        step = np.median(steps, axis=1) if steps.size else np.zeros(2)
        count = min(_MOST_SAMPLES_ACROSS, max(1, round(math.hypot(*step))))
        shifts.append([step * ((n + 0.5) / count - 0.5) for n in range(count)])
    offsets = np.array([down + across for down, across in product(*shifts)])
    return places[:, None] + offsets.T[:, :, None, None]


def _gather(image: Image, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Read a strip at a time, since a chip covers 160 million pixels of a 10 m map."""
    values = np.empty(len(rows))
    strips = rows // max(1, _STRIP_PIXELS // (np.ptp(columns) + 1)) if len(rows) else rows
    for strip in np.unique(strips):
        y, x = rows[own := strips == strip], columns[own]
        window = image.read(slice(y.min(), y.max() + 1), slice(x.min(), x.max() + 1))
        values[own] = window[y - y.min(), x - x.min()]
    return values


@dataclass(frozen=True)
class PointLabels:
    table: pd.DataFrame
    """`lon`, `lat`, `label` as it is stored, and perhaps `split`."""
    codes: Codes

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(unit_vectors(self.table["lon"].to_numpy(), self.table["lat"].to_numpy()))

    def near(self, cap: Cap) -> np.ndarray:
        return np.array(self._tree.query_ball_point(*cap), int)

    def paint(
        self, lon: np.ndarray, lat: np.ndarray, near: np.ndarray, gaps: np.ndarray
    ) -> Painted:
        """Of the points in one pixel, those nearest in time count."""
        points = self.table.iloc[near]
        places = PixelFinder(lon, lat)(points["lon"].to_numpy(), points["lat"].to_numpy())
        rows, columns = np.floor(np.array(places) + 0.5)
        points = points.assign(pixel=rows * CHIP_PX + columns, gap=gaps).dropna(subset="pixel")
        points = points[points["gap"] == points.groupby("pixel")["gap"].transform("min")]
        pixels, values = points["pixel"].to_numpy(int), points["label"].to_numpy()
        agreed = consensus(pixels, values, classes=bool(self.codes.classes))
        labels = np.full(lon.shape, np.nan)
        labels.flat[agreed.index.to_numpy()] = agreed.to_numpy()
        return Painted(labels, frozenset(points.get("split", ())))

    def close(self) -> None:
        """Nothing is open."""
