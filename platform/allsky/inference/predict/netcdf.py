"""Writing predictions as CF NetCDF, some rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import netCDF4
import numpy as np

from allsky.inference.predict.product import Quality, Variable, cf_name, mark
from allsky.sources.ground import LATITUDE, LONGITUDE, Coordinate, Ground

LEAD = {"standard_name": "forecast_period", "units": "minutes"}
NO_CLASS = np.iinfo(np.int32).min + 1

_TIME = {"units": "seconds since 1970-01-01 00:00:00", "calendar": "proleptic_gregorian"}
_QUALITY = {
    "long_name": "why a value is missing or in doubt",
    "standard_name": "status_flag",
    "flag_masks": np.array([flag.value for flag in Quality], np.uint8),
    "flag_meanings": " ".join(str(flag.name).lower() for flag in Quality),
}
_TAKEN_NAMES = {
    *("time", "valid_time", "lead", "y", "x", "lat", "lon", "crs", "quality"),
    *("class", "class_name", "feature", "height", "distance"),
}
_CHUNK_PX = 128, 2048


class Piece(NamedTuple):
    """Some rows of one image's output, and what they took."""

    top: int
    values: np.ndarray
    """(plane, y, x)"""
    quality: np.ndarray
    positions: np.ndarray | None
    """Longitude and latitude, (2, y, x)."""
    tiles: int
    tiles_run: int
    gaps: np.ndarray
    """For each input plane, a count of missing pixels, to compare with the other planes'."""


def variable_name(text: str) -> str:
    """A name from the user's data that clashes with none of the file's own."""
    name = cf_name(text)
    return f"predicted_{name}" if name in _TAKEN_NAMES else name


def size_bytes(ground: Ground, times: int, variables: Sequence[Variable]) -> int:
    """Of a group, nearly. Classes and flags compress to little."""
    planes = sum(len(variable.planes) for variable in variables if not variable.class_ids)
    return 4 * ground.shape[0] * ground.shape[1] * (times * planes + 2 * ground.needs_positions)


class GroupWriter:
    """The predictions for one piece of ground. Real values are left uncompressed: zlib would take
    longer over them than a small model does, and save little."""

    def __init__(
        self,
        group: netCDF4.Dataset,
        ground: Ground,
        times: Sequence[np.datetime64],
        variables: Sequence[Variable],
    ) -> None:
        self.group, self.ground, self.variables = group, ground, variables
        self._seconds = np.array(times, "datetime64[s]").astype(float)
        for name, side in zip(ground.dimensions, ground.shape, strict=True):
            group.createDimension(name, side)
        time = _TIME | {"standard_name": "time", "axis": "T"}
        self._auxiliary(Coordinate("time", "time", self._seconds, time))
        self._placing = self._auxiliary(*ground.coordinates)
        if ground.needs_positions:
            for name, attributes in (("lon", LONGITUDE), ("lat", LATITUDE)):
                self._create(name, "f4", ground.dimensions, attributes, fill_value=np.nan)
                self._placing.append(name)
        if ground.mapping:
            self._create("crs", "i4", (), ground.mapping)[...] = 0
        for variable in variables:
            self._create_output(variable)
        self._create_image("quality", "u1", (), _QUALITY, [], fill_value=False)

    def _create(
        self, name: str, kind: Any, dimensions: Sequence[str], attributes: dict, **how: Any
    ) -> netCDF4.Variable:
        created = self.group.createVariable(name, kind, dimensions, **how)
        created.setncatts(attributes)
        return created

    def _auxiliary(self, *coordinates: Coordinate) -> list[str]:
        """Write those that are new, and name those that are not a dimension's own."""
        for each in coordinates:
            if each.dimension not in self.group.dimensions:
                self.group.createDimension(each.dimension, len(each.values))
            if each.name not in self.group.variables:
                kind = str if each.values.dtype.kind == "U" else each.values.dtype
                self._create(each.name, kind, [each.dimension], each.attributes)[:] = each.values
        return [each.name for each in coordinates if each.name != each.dimension]

    def _valid_times(self, lead: Coordinate) -> str:
        name = lead.name.replace("lead", "valid_time", 1)
        if name not in self.group.variables:
            valid = self._create(name, "f8", ("time", lead.name), _TIME | {"standard_name": "time"})
            valid[:] = self._seconds[:, None] + 60 * lead.values
            self.group["time"].standard_name = "forecast_reference_time"
        return name

    def _create_output(self, variable: Variable) -> None:
        auxiliary = self._auxiliary(*variable.coordinates)
        auxiliary += [self._valid_times(c) for c in variable.coordinates if c.attributes == LEAD]
        kind, fill = ("i4", NO_CLASS) if variable.class_ids else ("f4", np.nan)
        planes = [coordinate.dimension for coordinate in variable.coordinates[:1]]
        attributes = variable.attributes | {"ancillary_variables": "quality"}
        self._create_image(variable.name, kind, planes, attributes, auxiliary, fill_value=fill)

    def _create_image(
        self,
        name: str,
        kind: str,
        planes: Sequence[str],
        attributes: dict[str, Any],
        auxiliary: list[str],
        **how: Any,
    ) -> None:
        placing = {
            "grid_mapping": "crs" if self.ground.mapping else "",
            "coordinates": " ".join(self._placing + auxiliary),
        }
        if kind != "f4":
            chunk = (1, *map(min, _CHUNK_PX, self.ground.shape))
            # Each group's cache lasts until the file closes, so it holds two rows of chunks.
            cache_bytes = 2 * chunk[1] * (self.ground.shape[1] + chunk[2]) * np.dtype(kind).itemsize
            how |= {"zlib": True, "complevel": 1, "chunksizes": chunk, "chunk_cache": cache_bytes}
        attributes = attributes | {key: text for key, text in placing.items() if text}
        self._create(name, kind, ("time", *planes, *self.ground.dimensions), attributes, **how)

    def write(self, time: int, piece: Piece) -> np.ndarray:
        """Write a piece of the image at a place along `time`, and return its final quality."""
        rows, values = slice(piece.top, piece.top + len(piece.quality)), piece.values
        # Resizing spreads a gap, so an output can be missing where its own pixel was not.
        missing = (piece.quality & np.uint8(Quality.MISSING) > 0) | np.isnan(values).all(axis=0)
        values[:, missing] = np.nan
        for variable in self.variables:
            planes = values[variable.planes.start : variable.planes.stop]
            if variable.class_ids:
                likeliest = np.array(variable.class_ids, np.int32)[planes.argmax(axis=0)]
                planes = np.where(missing, NO_CLASS, likeliest)[None]
            self.group[variable.name][time, ..., rows, :] = (
                planes if variable.coordinates else planes[0]
            )
        self.group["quality"][time, rows] = quality = piece.quality | mark(missing, Quality.MISSING)
        if piece.positions is not None:
            self.group["lon"][rows], self.group["lat"][rows] = piece.positions
        return quality
