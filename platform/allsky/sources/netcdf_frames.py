"""A user's own CF NetCDF, as series of frames with north up and time ascending."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

from allsky.errors import UnreadableFile, UserError, listing, unknown
from allsky.files import Paths, find_files
from allsky.sources.netcdf_bands import dated, wavelength_um, with_bands_apart
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE
from allsky.store.layout import TIME_DTYPE

MAX_FRAME_PIXELS = 1 << 28

NETCDF_SUFFIXES = (".nc", ".nc4", ".netcdf", ".cdf")
_AXIS_NAMES = {
    "y": {"y", "lat", "latitude", "rlat", "northing", "projection_y_coordinate", "grid_latitude"},
    "x": {"x", "lon", "longitude", "rlon", "easting", "projection_x_coordinate", "grid_longitude"},
}


@dataclass(frozen=True)
class Grid:
    """Frames with equal grids cover the same ground."""

    height: int
    width: int
    first_row: int
    first_column: int
    """Where the first pixel lies, counted in pixels from the origin of the coordinates."""
    spacing: str

    @property
    def number(self) -> int:
        return zlib.crc32(repr(self).encode()) >> 1


@dataclass(frozen=True)
class Field:
    """One variable of one file."""

    file: Path
    name: str
    unit: str
    packing: tuple[str, float, float, int] | None
    """Type, scale, offset and fill, if the file packs it into integers."""
    grid: Grid
    times: np.ndarray
    synthetic: bool
    wavelength_um: float | None = None
    sun_corrected: bool = False


@contextmanager
def opened(file: Path) -> Iterator[xr.Dataset]:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            xr.open_dataset(file, engine="netcdf4", decode_coords="all", cache=False) as dataset,
        ):
            yield with_bands_apart(dated(dataset))
    except (OSError, RuntimeError, ValueError) as error:
        raise UnreadableFile(file, f"as CF NetCDF: {str(error).splitlines()[0][:150]}") from None


def find_netcdf_files(paths: Paths) -> list[Path]:
    return find_files(paths, lambda file: file.suffix.lower() in NETCDF_SUFFIXES, "NetCDF files")


def find_fields(paths: Paths, variables: Sequence[str] = ()) -> list[Field]:
    """The named variables of each file, or else all that are images in time."""
    fields, offered = [], set()
    for file in find_netcdf_files(paths):
        with opened(file) as dataset:
            names = _image_names(dataset, file)
            offered.update(names)
            for name in (name for name in names if name in variables or not variables):
                fields.append(_field(dataset, name, file))
    for name in set(variables) - offered:
        raise unknown("variable", name, sorted(offered))
    return fields


def find_time(dataset: xr.Dataset) -> str | None:
    """The name of the variable that dates the images."""
    bounds = {(v.encoding | v.attrs).get("bounds") for v in dataset.variables.values()}
    times = [
        str(name)
        for name, variable in dataset.variables.items()
        if variable.dtype.kind == "M"
        and variable.ndim < 2
        and name not in bounds
        and not _along_an_image(dataset, variable)
    ]
    return max(
        times,
        key=lambda n: (
            dataset[n].size,
            dataset[n].attrs.get("standard_name") == "time",
            n.lower() in ("time", "valid_time"),
        ),
        default=None,
    )


def _time_name(dataset: xr.Dataset, file: Path) -> str:
    if (name := find_time(dataset)) is None:
        raise UserError(
            f"{file} has no time. It needs a variable with CF units such as 'seconds since "
            "1970-01-01', in the standard calendar."
        )
    return name


def _along_an_image(dataset: xr.Dataset, times: xr.Variable) -> bool:
    """As the time of each scan line is."""
    images = [
        v for v in dataset.data_vars.values() if v.ndim > 1 and set(times.dims) <= set(v.dims)
    ]
    return times.size > 1 and bool(images) and all(v.squeeze().ndim == 2 for v in images)


def _image_names(dataset: xr.Dataset, file: Path) -> list[str]:
    time = dataset[_time_name(dataset, file)].squeeze()
    names = [
        str(name)
        for name, variable in dataset.data_vars.items()
        if variable.dtype.kind in "fiu"
        and set(time.dims) <= set(variable.dims)
        and variable.squeeze().ndim == time.ndim + 2
        and not is_axis(dataset, name, "y", "x")
    ]
    if not names:
        shapes = listing(f"{name} {dict(v.sizes)}" for name, v in dataset.data_vars.items())
        raise UserError(
            f"{file} has no variable of time, y and x; it has {shapes or 'none'}. Select one "
            "level or member first."
        )
    return names


def is_axis(dataset: xr.Dataset, name: object, *axes: str) -> bool:
    attributes = dataset[name].attrs
    words = {
        str(w).lower() for w in (name, attributes.get("axis"), attributes.get("standard_name"))
    }
    return any(words & _AXIS_NAMES[axis] for axis in axes)


def oriented(dataset: xr.Dataset, name: str, file: Path) -> xr.DataArray:
    """Still lazy, as (time, y, x) or, in a file of one frame, (y, x)."""
    time, field = dataset[_time_name(dataset, file)].squeeze(), dataset[name].squeeze()
    y, x = (dimension for dimension in field.dims if dimension not in time.dims)
    if is_axis(dataset, y, "x") or is_axis(dataset, x, "y"):
        y, x = x, y
    lat, _ = find_lat_lon(dataset, y, x)
    northing = (
        field[y]
        if y in field.coords
        else lat.isel({x: 0}, missing_dims="ignore")
        if lat is not None
        else None
    )
    if northing is not None and northing[0] < northing[-1]:
        field = field.isel({y: slice(None, None, -1)})
    if x in field.coords and np.median(np.diff(field[x].astype(float))) < 0:
        field = field.isel({x: slice(None, None, -1)})
    return field.transpose(*time.dims, y, x)


def find_lat_lon(dataset: xr.Dataset, y: object, x: object) -> list[xr.DataArray | None]:
    def find(*names: str) -> xr.DataArray | None:
        for name, variable in dataset.variables.items():
            words = {str(name).lower(), variable.attrs.get("standard_name")}
            if words & set(names) and variable.ndim and set(variable.dims) <= {y, x}:
                return dataset[name]
        return None

    return [find("lat", "latitude"), find("lon", "longitude")]


def _field(dataset: xr.Dataset, name: str, file: Path) -> Field:
    field = oriented(dataset, name, file)
    (height, width), firsts, steps = field.shape[-2:], [], []
    if height * width > MAX_FRAME_PIXELS:
        raise UserError(f"{name} in {file} has over {MAX_FRAME_PIXELS:,} pixels a frame. Crop it.")
    for dimension in field.dims[-2:]:
        values = field[dimension].values.astype(float)
        steps.append(float(np.median(np.diff(values))) or 1.0)
        firsts.append(int(np.floor(values[0] / steps[-1] + 0.25)))
    times = np.atleast_1d(dataset[_time_name(dataset, file)].squeeze().dt.round("s").values)
    if np.isnat(times).any():
        raise UserError(f"{file} has a frame with no time.")
    return Field(
        file=file,
        name=name,
        unit=str(field.attrs.get("units", "")).strip(),
        packing=_packing(dataset[name].encoding),
        grid=Grid(height, width, firsts[0], firsts[1], f"{steps[0]:.3g} {steps[1]:.3g}"),
        times=times.astype(TIME_DTYPE),
        synthetic=SYNTHETIC_ATTRIBUTE in dataset.attrs,
        wavelength_um=wavelength_um(dataset[name]),
        sun_corrected="sunz_corrected" in str(field.attrs.get("modifiers")),
    )


def _packing(encoding: dict) -> tuple[str, float, float, int] | None:
    dtype, fill = np.dtype(encoding["dtype"]), encoding.get("_FillValue")
    if dtype.kind not in "iu" or dtype.itemsize > 2 or fill is None or "_Unsigned" in encoding:
        return None
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    return dtype.name, float(scale), float(offset), int(fill)


def read_rows(field: Field, frames: Sequence[int], top: int, bottom: int) -> np.ndarray:
    """Float32 (frame, y, x) in physical units, with NaN for gaps."""
    with opened(field.file) as dataset:
        lazy = oriented(dataset, field.name, field.file)[..., top:bottom, :]
        parts = [lazy[frame] for frame in frames] if lazy.ndim == 3 else [lazy]
        values = np.stack([part.values for part in parts])
        low, high = valid_range(dataset[field.name])
    return np.where((values >= low) & (values <= high), values, np.nan).astype(np.float32)


def valid_range(variable: xr.DataArray) -> tuple[float, float]:
    """In physical units. xarray applies neither CF's `valid_*`, nor NetCDF's default fill."""
    attributes, encoding = variable.attrs, variable.encoding
    stored = np.dtype(encoding["dtype"])
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)

    def as_stored(limit: np.generic) -> float:
        if limit.dtype.kind == "f" and stored.kind != "f":  # given unpacked, as many producers do
            return (float(limit) - offset) / scale
        return float(limit.astype(f"u{stored.itemsize}") if "_Unsigned" in encoding else limit)

    ends = [attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)]
    low, high = (as_stored(np.ravel(end)[0]) for end in attributes.get("valid_range", ends))
    if "_FillValue" not in encoding and "_Unsigned" not in encoding and stored.itemsize > 1:
        fill = float(netCDF4.default_fillvals[stored.str[1:]])
        inside = fill / 2 if stored.kind == "f" else fill - np.sign(fill)
        low, high = (low, min(high, inside)) if fill > 0 else (max(low, inside), high)
    slack = 0.5 if stored.kind in "iu" else 0
    low, high = sorted([(low - slack) * scale + offset, (high + slack) * scale + offset])
    return low, high


def locate(field: Field, rows: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
    """`lat` and `lon` of some pixels, if the file gives them."""
    with opened(field.file) as dataset:
        y, x = oriented(dataset, field.name, field.file).dims[-2:]
        lat, lon = find_lat_lon(dataset, y, x)
        if lat is None or lon is None:
            return {}
        located = dataset.assign_coords(_lat=lat.variable, _lon=lon.variable)
        pixels = {y: xr.DataArray(rows), x: xr.DataArray(columns)}
        picked = oriented(located, field.name, field.file).isel(pixels)
        return {"lat": picked["_lat"].values, "lon": (picked["_lon"].values + 180) % 360 - 180}
