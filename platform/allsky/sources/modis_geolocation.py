"""The position and angles of every MODIS pixel, from MOD03 or from a granule's own 5 km samples.

Scans overlap towards the swath's edges, so nothing is interpolated from one scan to the next.
"""

from typing import NamedTuple

import numpy as np
from geotiepoints.modisinterpolator import modis_5km_to_1km
from pyhdf.SD import SD

ROWS_PER_SCAN = 10
FULL_WIDTH_PX = 1354
_TIE_SPACING_PX, _FIRST_TIE_PX = 5, 2
_SUBSET_STARTS = "Subset Starting Frame Indices {}km"


class Geolocation(NamedTuple):
    """(y, x) arrays in degrees, NaN where unknown."""

    lon: np.ndarray
    lat: np.ndarray
    solar_zenith: np.ndarray
    view_zenith: np.ndarray


def read_samples(file: SD, rows: slice = slice(None)) -> Geolocation:
    """As the file holds them: at 5 km in a granule, and at 1 km in MOD03."""

    def degrees(name: str, limit: float) -> np.ndarray:
        variable = file.select(name)
        values = variable[rows] * np.float32(variable.attributes().get("scale_factor", 1))
        return np.where(np.abs(values) <= limit, values, np.nan)  # fills lie far outside

    limits = {"Longitude": 180, "Latitude": 90, "SolarZenith": 180, "SensorZenith": 90}
    return Geolocation(*(degrees(name, limit) for name, limit in limits.items()))


def interpolate(file: SD, scans: slice, width: int) -> Geolocation:
    """Some scans of a granule at 1 km."""
    tie_rows = slice(2 * scans.start, 2 * scans.stop)
    ties = read_samples(file, tie_rows)
    # Each pixel's place among its row's tie points. A subset's rows start where its track lies.
    places = np.arange(width, dtype=float)[None, None] - _FIRST_TIE_PX
    if _SUBSET_STARTS.format(1) in file.datasets():
        fine, coarse = (file.select(_SUBSET_STARTS.format(km))[:].astype(float) for km in (1, 5))
        fine = np.where(fine < 0, np.nan, fine).reshape(-1, 1, ROWS_PER_SCAN, 1)[scans]
        places = places + fine - _TIE_SPACING_PX * coarse.reshape(-1, 2, 1, 1)[scans]
    places = places / _TIE_SPACING_PX
    if width == FULL_WIDTH_PX:
        # As satpy does: this one knows how pixels grow towards the swath's edges.
        lon, lat = modis_5km_to_1km(ties.lon, ties.lat, ties.view_zenith)
    else:
        lon, lat = _on_the_sphere(ties, places)
    angles = (_bilinear(tie, places) for tie in (ties.solar_zenith, ties.view_zenith))
    return Geolocation(lon, lat, *angles)


def _on_the_sphere(ties: Geolocation, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Through unit vectors, which have no date line or pole."""
    lon, lat = np.radians([ties.lon, ties.lat], dtype=float)
    vectors = (np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat))
    x, y, z = (_bilinear(part, places) for part in vectors)
    lon, lat = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]).astype(np.float32)
    return lon, lat


def _bilinear(ties: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`places` broadcasts to (scan, its two tie rows, its rows, x). Edges are extrapolated."""
    places = places.reshape((1,) * (4 - places.ndim) + places.shape).astype(ties.dtype)
    by_scan = ties.reshape(-1, 2, 1, ties.shape[1])
    left = np.nan_to_num(places).clip(0, ties.shape[1] - 2).astype(int)
    before, after = (np.take_along_axis(by_scan, left + step, axis=3) for step in (0, 1))
    upper, lower = (before + (after - before) * (places - left.astype(ties.dtype))).swapaxes(0, 1)
    down = (np.arange(ROWS_PER_SCAN, dtype=ties.dtype)[:, None] - _FIRST_TIE_PX) / _TIE_SPACING_PX
    return (upper + (lower - upper) * down).reshape(-1, places.shape[-1])
