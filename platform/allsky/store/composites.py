"""A daily composite on disk: Zarr on the global 0.01° grid, with CF coordinates and projection."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from pyproj import CRS
from zarr.codecs import BloscCodec

from allsky.channels import MODIS, channel
from allsky.errors import UserError
from allsky.store.layout import packed_attributes
from allsky.store.packing import CHIPS
from allsky.store.record import is_store

PX_PER_DEGREE = 100
GRID_HEIGHT, GRID_WIDTH = 180 * PX_PER_DEGREE, 360 * PX_PER_DEGREE
PLANES = (*MODIS, "solar_zenith", "view_zenith", "granule_start")
STRIP_PX = 512

_SHARD_PX = (STRIP_PX, 8 * STRIP_PX)

WriteStrip = Callable[[int, int, np.ndarray, bool], None]
"""Takes a row and column of the global grid, packed planes, and whether they are synthetic."""


def holds(path: Path, made_from: str) -> bool:
    """Whether this very composite is there already. Anything else there is refused."""
    if not path.exists():
        return False
    if not is_store(path) or zarr.open_group(path, mode="r").attrs.get("source") != made_from:
        raise UserError(f"{path} already exists, from other input. Choose another --composites.")
    return True


@contextmanager
def writing_composite(
    path: Path, day: date, rows: range, columns: range, made_from: str
) -> Iterator[WriteStrip]:
    """`columns` may run past the date line. The composite appears when the block succeeds."""
    draft = path.with_name(f".{path.name}")  # always the same, so a rerun clears what a kill left
    root = zarr.create_group(draft, overwrite=True)
    root.attrs.update({"Conventions": "CF-1.11", "date": str(day), "source": made_from})
    arrays = [_plane(root, name, day, (len(rows), len(columns))) for name in PLANES]
    _add_coordinates(root, rows, columns)

    def write(top: int, left: int, planes: np.ndarray, synthetic: bool) -> None:
        y, x = top - rows.start, (left - columns.start) % GRID_WIDTH
        for array, plane in zip(arrays, planes, strict=True):
            array[y : y + plane.shape[0], x : x + plane.shape[1]] = plane
        if synthetic:
            root.attrs["synthetic"] = "SYNTHETIC: made from generated granules."

    try:
        yield write
        with warnings.catch_warnings(action="ignore"):  # that it is an extension to Zarr v3
            zarr.consolidate_metadata(str(draft))
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _plane(root: zarr.Group, name: str, day: date, shape: tuple[int, int]) -> Any:
    unit = channel(name).unit if name in MODIS else "degree"
    attributes = packed_attributes(CHIPS) | {"units": unit}
    if name == "granule_start":
        attributes = {"units": f"minutes since {day}", "_FillValue": CHIPS.fill}
    return root.create_array(
        name,
        shape=shape,
        dtype=CHIPS.dtype,
        fill_value=CHIPS.fill,
        chunks=(STRIP_PX, STRIP_PX),
        shards=_SHARD_PX,
        compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
        dimension_names=("lat", "lon"),
        attributes=attributes | {"grid_mapping": "crs", "coordinates": "crs"},
    )


def _add_coordinates(root: zarr.Group, rows: range, columns: range) -> None:
    axes = {
        "lat": (90 - (np.array(rows) + 0.5) / PX_PER_DEGREE, "latitude", "degrees_north"),
        "lon": ((np.array(columns) + 0.5) / PX_PER_DEGREE - 180, "longitude", "degrees_east"),
    }
    for name, (degrees, standard_name, units) in axes.items():
        attributes: dict[str, Any] = {"standard_name": standard_name, "units": units}
        root.create_array(name, data=degrees, dimension_names=[name], attributes=attributes)
    root.create_array("crs", shape=(), dtype="int8", attributes=CRS.from_epsg(4326).to_cf())
