"""The first four commands of docs/fine-tuning.md, as they are written there."""

import re
import shlex

import numpy as np
import pytest
import rasterio
import xarray as xr
from rasterio.transform import from_bounds
from scipy.interpolate import griddata

import allsky
from support import MICRO, REPOSITORY

QUICKLY = MICRO | {"train.steps": 30, "optimizer.rate": 0.01, "cluster.workers": 0}
SIDE_PX = 600


def write_surface(scene, file):
    """In degrees, unlike the scan's grid: "land" wherever the scan is warm."""
    thinned = scene.sel(channel="abi_c14")[::2, ::2]
    lon, lat, kelvin = (
        thinned.lon.values.ravel(),
        thinned.lat.values.ravel(),
        thinned.values.ravel(),
    )
    transform = from_bounds(lon.min(), lat.min(), lon.max(), lat.max(), SIDE_PX, SIDE_PX)
    centres = transform @ tuple(np.indices((SIDE_PX, SIDE_PX))[::-1] + 0.5)
    warm = griddata((lon, lat), kelvin > np.median(kelvin), centres, "nearest")
    grid = {"width": SIDE_PX, "height": SIDE_PX, "crs": "EPSG:4326", "transform": transform}
    with rasterio.open(file, "w", "GTiff", count=1, dtype="uint8", **grid) as raster:
        raster.write(1 + warm.astype("uint8"), 1)


@pytest.mark.processes
def test_four_commands_turn_a_label_file_into_a_map(cli, day_scan, tmp_path, monkeypatch):
    page = (REPOSITORY / "docs" / "fine-tuning.md").read_text(encoding="utf-8")
    commands = [
        shlex.split(line) for line in re.search("```sh\n(.*?)```", page, re.S)[1].splitlines()
    ]
    assert len(commands) == 4
    monkeypatch.chdir(tmp_path)
    scene = allsky.read_scene(day_scan.rename("goes"))
    write_surface(scene, "surface.tif")

    for _, *arguments in commands:
        changes = [f"{key}={value}" for key, value in QUICKLY.items() if arguments[0] == "train"]
        status, _, error = cli(*arguments, *changes)
        assert status == 0, error

    kelvin = scene.sel(channel="abi_c14").values
    with xr.open_dataset("map.nc") as result:
        assert (result.surface.values.squeeze() == 1 + (kelvin > np.median(kelvin))).mean() > 0.85
    assert (tmp_path / "map.png").stat().st_size > 10_000
