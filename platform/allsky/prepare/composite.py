"""Resampling a day's MODIS granules to a window of the global 0.01° grid.

Each granule is resampled alone, by elliptical weighted averaging. A cell then takes all its bands
from the daylit granule that saw it most directly.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from allsky.channels import MODIS
from allsky.region import Region
from allsky.store.arrays import recycled_empty
from allsky.store.composites import GRID_HEIGHT, GRID_WIDTH, PLANES, PX_PER_DEGREE
from allsky.store.packing import CHIP_PX, CHIPS, pack

if TYPE_CHECKING:
    from allsky.sources.modis import ModisReader

MAX_SOLAR_ZENITH_DEGREES = 72
# A granule is read once for each tile that it reaches, and a tile takes 430 MB.
_TILE_PX = (3072, 4096)
_PATCH_PX = 384
_THREADS = 2
_PROBE_EVERY_PX = 8
# More than half the way between probes at the swath's edge, and a pixel's radius.
_PROBE_MARGIN_DEGREES = 0.3
_WIDEST_PIXEL_CELLS, _WIDEST_POLAR_PIXEL_CELLS = 10, 4000


class Window(NamedTuple):
    """Rows and columns of the global grid, which starts at 90° N, 180° W."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def covering(cls, region: Region) -> list[Self]:
        """Whole chips, as far as the grid goes: one window, or one each side of the date line."""

        def span(first_degrees: float, last_degrees: float, size: int) -> tuple[int, int]:
            first, last = (d * PX_PER_DEGREE / CHIP_PX for d in (first_degrees, last_degrees))
            return math.floor(first) * CHIP_PX, min(size, math.ceil(last) * CHIP_PX)

        rows = span(90 - region.north, 90 - region.south, GRID_HEIGHT)
        sides = [(region.west, region.east)]
        if region.west > region.east:
            sides = [(region.west, 180), (-180, region.east)]
        windows = [cls(*rows, *span(west + 180, east + 180, GRID_WIDTH)) for west, east in sides]
        if sum(window.shape[1] for window in windows) > GRID_WIDTH:  # the two sides meet
            return [cls(*rows, 0, GRID_WIDTH)]
        return windows

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def cut(self, height: int, width: int) -> Iterator["Window"]:
        for top in range(self.top, self.bottom, height):
            for left in range(self.left, self.right, width):
                yield Window(
                    top, min(self.bottom, top + height), left, min(self.right, left + width)
                )

    def tiles(self) -> Iterator["Window"]:
        return self.cut(*_TILE_PX)

    def cells(self, lon: np.ndarray, lat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Row and column within this window. Longitude wraps on the far side of the Earth."""
        half_width = self.shape[1] / 2
        east = lon - ((self.left + half_width) / PX_PER_DEGREE - 180)
        east -= 360 * np.rint(east / 360)
        south = 90 - self.top / PX_PER_DEGREE - lat
        return south * PX_PER_DEGREE - 0.5, east * PX_PER_DEGREE + (half_width - 0.5)

    def near(self, lon: np.ndarray, lat: np.ndarray, margin_degrees: float) -> np.ndarray:
        """Which points are inside, or within so many degrees of arc."""
        (rows, columns), (height, width) = self.cells(lon, lat), self.shape
        margin = margin_degrees * PX_PER_DEGREE
        level = np.abs(rows - height / 2) < height / 2 + margin
        wider = margin * _stretch(np.abs(lat) + margin_degrees)
        return level & (np.abs(columns - width / 2) < width / 2 + wider)


def _stretch(lat: np.ndarray) -> np.ndarray:
    """How many times taller than wide a cell is."""
    return 1 / np.cos(np.radians(np.minimum(lat, 89.99)))


def probes(field: np.ndarray, rows_per_scan: int, every: int) -> np.ndarray:
    """(scan, probe): some of the middle row of each scan, with both ends."""
    return field[rows_per_scan // 2 :: rows_per_scan, np.r_[0 : field.shape[1] : every, -1]]


class Composite:
    """`planes` (plane, y, x) holds `PLANES`, packed as chips are."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.planes = recycled_empty((len(PLANES), *window.shape), np.dtype(CHIPS.dtype))
        self.planes.fill(CHIPS.fill)

    def add(self, reader: "ModisReader") -> None:
        """Give a granule the cells that it wins. Of equal view zeniths, the first added wins."""
        lon, lat, solar_zenith, view_zenith = reader.geolocation
        view_zenith = np.where(reader.observed(), view_zenith, np.nan)
        probed = [probes(f, reader.rows_per_scan, _PROBE_EVERY_PX) for f in reader.geolocation]
        daylit = probed[2] < MAX_SOLAR_ZENITH_DEGREES + 1

        def add_to(patch: Window) -> None:
            scans, columns = np.nonzero(
                daylit & patch.near(probed[0], probed[1], _PROBE_MARGIN_DEGREES)
            )
            if not len(scans):
                return
            part = np.s_[
                scans.min() * reader.rows_per_scan : (scans.max() + 1) * reader.rows_per_scan,
                max(0, columns.min() - 1) * _PROBE_EVERY_PX : (columns.max() + 1) * _PROBE_EVERY_PX
                + 1,
            ]
            fields = {"solar_zenith": solar_zenith[part], "view_zenith": view_zenith[part]}
            fields |= {
                n: reader.tables[n].take(counts[part]) for n, counts in reader.counts.items()
            }
            resampled = _resample(patch, lon[part], lat[part], fields, reader.rows_per_scan)
            if resampled:
                self._keep_winners(patch, resampled, 60 * reader.time.hour + reader.time.minute)

        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(add_to, self.window.cut(_PATCH_PX, _PATCH_PX)))

    def _keep_winners(self, patch: Window, resampled: dict[str, np.ndarray], minute: int) -> None:
        top, left = patch.top - self.window.top, patch.left - self.window.left
        view = self.planes[:, top : top + patch.shape[0], left : left + patch.shape[1]]
        held = dict(zip(PLANES, view, strict=True))
        wins = pack(resampled["view_zenith"]) < held["view_zenith"]  # the fill is the largest
        wins &= resampled["solar_zenith"] < MAX_SOLAR_ZENITH_DEGREES
        if not wins.any():
            return
        held["granule_start"][wins] = minute
        for name in (*MODIS, "solar_zenith", "view_zenith"):
            packed = pack(resampled[name]) if name in resampled else np.uint16(CHIPS.fill_value)
            np.copyto(held[name], packed, where=wins)


def _resample(
    patch: Window, lon: np.ndarray, lat: np.ndarray, fields: dict[str, np.ndarray], scan_rows: int
) -> dict[str, np.ndarray]:
    """Empty if no pixel falls in the patch."""
    from pyresample.ewa import fornav  # takes a second, and only readers need it

    (rows, columns), (height, width) = patch.cells(lon, lat), patch.shape
    if not ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).any():
        return {}
    resampled = np.empty((len(fields), height, width), np.float32)
    widest_cells = _WIDEST_PIXEL_CELLS * _stretch(np.nanmax(np.abs(lat)))
    fornav(
        columns,
        rows,
        None,
        list(fields.values()),
        scan_rows,
        out=list(resampled),
        # pyresample's own limit would leave stripes from 60° on, where cells grow narrow.
        weight_delta_max=min(_WIDEST_POLAR_PIXEL_CELLS, widest_cells),
    )
    return dict(zip(fields, resampled, strict=True))
