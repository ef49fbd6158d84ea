"""The baseline of `bench prepare`: the script that one would write with satpy alone.

    python plain_satpy.py abi|modis FOLDER OUT.zarr

It writes the same chips, packed alike, and leaves dask to use every core.
"""

import sys
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from pyresample import create_area_def
from satpy import Scene
from satpy.readers.core.grouping import group_files

ABI = [f"C{number:02d}" for number in (2, 3, 1, 5, 6, 7, 4, 9, 10, 11, 12, 14, 15, 16)]
MODIS = ["1", "2", "3", "6", "7", "21", "26", "27", "28", "29", "30", "31", "32", "33"]
ANGLES = ["solar_zenith_angle", "satellite_zenith_angle"]
CHIP_PX, FILL = 128, 65535
BLOCK_DEGREES = CHIP_PX / 100


def pack(values: da.Array) -> da.Array:
    return da.where(da.isfinite(values), da.rint((values + 20) / 0.008), FILL).astype(np.uint16)


def append_chips(store: zarr.Array, image: np.ndarray) -> None:
    rows, columns = (size // CHIP_PX for size in image.shape[1:])
    for row in range(rows):
        strip = image[:, row * CHIP_PX : (row + 1) * CHIP_PX, : columns * CHIP_PX]
        chips = strip.reshape(len(image), CHIP_PX, columns, CHIP_PX).transpose(2, 0, 1, 3)
        store.append(chips[(chips == FILL).mean(axis=(1, 2, 3)) <= 0.25])


def abi(files: list[str], store: zarr.Array) -> None:
    for group in group_files(files, reader="abi_l1b"):
        scene = Scene(filenames=group)
        scene.load(ABI)
        scene = scene.resample(scene["C01"].attrs["area"], resampler="native")
        append_chips(store, pack(da.stack([scene[name].data for name in ABI])).compute())


def modis(files: list[str], store: zarr.Array) -> None:
    """Each granule is resampled to its own box of the grid, and merged into the box of them all."""
    scenes = [Scene(filenames=[file], reader="modis_l1b") for file in files]
    boxes = []
    for scene in scenes:
        scene.load(MODIS + ANGLES, resolution=1000)
        lon, lat = da.compute(*scene["1"].attrs["area"].get_lonlats())
        edges = np.array([90 - lat.max(), lon.min() + 180, 90 - lat.min(), lon.max() + 180])
        boxes.append((edges // BLOCK_DEGREES + [0, 0, 1, 1]).astype(int) * CHIP_PX)
    first, last = np.min(boxes, axis=0)[:2], np.max(boxes, axis=0)[2:]
    composite = np.full((len(MODIS) + len(ANGLES), *(last - first)), FILL, np.uint16)
    for scene, (top, left, bottom, right) in zip(scenes, boxes, strict=True):
        extent = (left / 100 - 180, 90 - bottom / 100, right / 100 - 180, 90 - top / 100)
        area = create_area_def("box", 4326, area_extent=extent, shape=(bottom - top, right - left))
        gridded = scene.resample(area, resampler="ewa")
        image = pack(da.stack([gridded[name].data for name in MODIS + ANGLES])).compute()
        held = composite[:, top - first[0] : bottom - first[0], left - first[1] : right - first[1]]
        np.copyto(held, image, where=(image[-1] < held[-1]) & (image[-2] < (72 + 20) / 0.008))
    append_chips(store, composite[: len(MODIS)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    kind, folder, out = sys.argv[1:]
    chip = (len(MODIS), CHIP_PX, CHIP_PX)
    chips = zarr.create_array(
        out, shape=(0, *chip), chunks=(1, *chip), dtype="u2", compressors=None
    )
    {"abi": abi, "modis": modis}[kind](sorted(map(str, Path(folder).iterdir())), chips)
