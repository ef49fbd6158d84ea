from datetime import datetime

import pytest

from allsky import read_scene
from allsky.api.prepare import prepare_abi
from allsky.demo.abi import write_scan


@pytest.fixture(scope="session")
def four_chips(tmp_path_factory):
    """A store of one scan at 2020-06-01 20:00, and `lon` and `lat` (chip, y, x) of its pixels."""
    folder = tmp_path_factory.mktemp("four")
    write_scan(folder / "abi", datetime(2020, 6, 1, 20), size_px=256)
    prepare_abi(folder / "abi", folder / "chips.zarr")
    scene = read_scene(folder / "abi")
    lon, lat = (
        scene[name].values.reshape(2, 128, 2, 128).swapaxes(1, 2).reshape(4, 128, 128)
        for name in ("lon", "lat")
    )
    return folder / "chips.zarr", lon, lat
