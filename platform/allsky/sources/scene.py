"""What every imager's reader offers, and a whole scene as an array."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from allsky.channels import Channel
from allsky.errors import UnreadableFile

if TYPE_CHECKING:
    import xarray as xr

Convert = Callable[[np.ndarray], np.ndarray]
"""Acts on each value alone, so a reader may apply it to a calibration table, not the pixels."""


class SceneReader(Protocol):
    """One scan or granule, opened so that it can be read a few rows at a time."""

    id: str
    time: datetime
    bands: tuple[Channel, ...]
    missing_channels: tuple[str, ...]
    synthetic: bool
    height: int
    width: int
    grid: int | None
    """Equal for scenes on one fixed grid, and None for a swath."""
    first_row: int = 0
    first_column: int = 0
    """Where the scene lies on that grid."""

    def read(self, name: str, top: int, bottom: int, convert: Convert = np.asarray) -> np.ndarray:
        """Rows of a band in percent or kelvin, with NaN for what is missing."""

    def lon_lat(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In degrees, at pixel coordinates. NaN where a pixel is not on Earth, or is unplaced."""

    def zeniths(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the sun and of the view, in degrees."""


def locate(reader: SceneReader, rows: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
    """Position and angles, by their names in a store."""
    names = ("lon", "lat", "solar_zenith", "view_zenith")
    values = (*reader.lon_lat(rows, columns), *reader.zeniths(rows, columns))
    return dict(zip(names, values, strict=True))


def whole_scene(reader: SceneReader) -> "xr.DataArray":
    """`values` (channel, y, x), with `lat` and `lon`."""
    import xarray as xr

    values = np.empty((len(reader.bands), reader.height, reader.width), np.float32)
    for place, band in enumerate(reader.bands):
        values[place] = reader.read(band.name, 0, reader.height)
    lon, lat = reader.lon_lat(*np.indices((reader.height, reader.width), np.float32))
    return xr.DataArray(
        values,
        dims=("channel", "y", "x"),
        coords={
            "channel": [band.name for band in reader.bands],
            "unit": ("channel", [band.unit for band in reader.bands]),
            "lat": (("y", "x"), lat, {"units": "degrees_north"}),
            "lon": (("y", "x"), lon, {"units": "degrees_east"}),
            "time": reader.time,
        },
        name="values",
        attrs={"scan": reader.id, "synthetic": int(reader.synthetic)},
    )


@contextmanager
def blaming(file: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into an error that names the file."""
    damage: tuple[type[Exception], ...] = (
        OSError,
        RuntimeError,
        ValueError,
        LookupError,
        AttributeError,
        *also,
    )
    try:
        yield
    except damage as error:
        reason = (str(error) or repr(error)).splitlines()[0][:100]
        raise UnreadableFile(file, reason) from None
