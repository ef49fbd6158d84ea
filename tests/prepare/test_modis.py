import json
import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime, timedelta

import numpy as np
import pyproj
import pytest
import xarray as xr
from pyresample import SwathDefinition, create_area_def
from pyresample.ewa import fornav, ll2cr

import allsky
from allsky.api.prepare import prepare_modis
from allsky.demo.modis import swath, weather, write_granule
from allsky.errors import UserError
from allsky.store.record import read_record, read_sources
from granules import in_daylight, real_swath, with_counts
from support import MICRO, REPOSITORY, json_from, real_data

TIME = datetime(2020, 6, 1, 10, 30)
BOX = "8,43,13,47"


def composite_of(folder, bbox):
    """The kept composite, whether or not the input is large enough for a chip."""
    try:
        prepare_modis(folder, folder / "chips.zarr", bbox=bbox, composites=folder / "kept")
    except UserError as error:
        assert "no usable sample" in str(error)
    (path,) = (folder / "kept").iterdir()
    return xr.open_zarr(path, chunks=None)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Three days of one granule, which covers `BOX`."""
    folder = tmp_path_factory.mktemp("modis")
    where = swath(TIME, 10, 45, scans=50)
    first = write_granule(folder, TIME, where)
    for day in (154, 155):
        os.link(first, first.with_name(first.name.replace("2020153", f"2020{day}")))
    return folder


def test_a_composite_equals_pyresamples_own_and_chips_are_cut_from_it(days, tmp_path):
    granule = min(days.iterdir())
    prepare_modis(granule, tmp_path / "chips.zarr", bbox=BOX, composites=tmp_path / "kept")
    composite = xr.open_zarr(tmp_path / "kept" / "terra_2020-06-01.zarr")
    assert pyproj.CRS.from_cf(composite[composite.modis_31.grid_mapping].attrs).to_epsg() == 4326
    assert (composite.modis_31.units, composite.modis_1.units) == ("K", "%")
    assert "SYNTHETIC" in composite.synthetic

    lon, lat, scene = composite.lon.values, composite.lat.values, allsky.read_scene(granule)
    extent = (lon[0] - 0.005, lat[-1] - 0.005, lon[-1] + 0.005, lat[0] + 0.005)
    area = create_area_def("box", 4326, area_extent=extent, shape=(len(lat), len(lon)))
    _, columns, rows = ll2cr(SwathDefinition(scene.lon.values, scene.lat.values), area)
    _, expected = fornav(columns, rows, area, scene.sel(channel="modis_31").values, 10)
    differs = ~np.isclose(composite.modis_31, expected, atol=0.02, rtol=0, equal_nan=True)
    assert differs.mean() < 1e-3  # cells on the very rim of a pixel's ellipse

    chips = allsky.open_store(tmp_path / "chips.zarr")
    assert chips.sizes["chip"] == 12
    assert (chips.time == np.datetime64(TIME)).all()
    for chip in (chips.isel(chip=n) for n in (0, 11)):
        box = {
            "lon": chip.lon.item() + np.array([-0.64, 0.64]),
            "lat": chip.lat.item() + np.array([0.64, -0.64]),
        }
        cells = composite.sel({axis: slice(*ends) for axis, ends in box.items()})
        np.testing.assert_array_equal(chip.chips.sel(channel="modis_31"), cells.modis_31)


@pytest.mark.parametrize(
    ("centre", "bbox"),
    [((180, -20, 192), "178,-20.5,-178,-19.5"), ((40, 82, 270), "30,84,50,89.5")],
    ids=["date line", "pole"],
)
def test_values_land_where_they_were_seen_and_leave_no_holes(tmp_path, centre, bbox):
    def field(lon, lat):
        east, north = (turn(np.radians(lon)) * (90 - lat) for turn in (np.sin, np.cos))
        return 12_000 + 4000 * np.sin(east) * np.cos(north)

    where = in_daylight(real_swath(TIME, *centre, scans=30))
    write_granule(tmp_path, TIME, where, variables := with_counts(field(where.lon, where.lat)))
    west, south, east, north = map(float, bbox.split(","))
    composite = composite_of(tmp_path, bbox).sel(
        lon=slice(west, east % 360), lat=slice(north, south)
    )
    assert composite.sizes["lon"] == round((east - west) % 360 * 100)
    counts = composite.modis_1 / 100 / variables["EV_250_Aggr1km_RefSB"][1]["reflectance_scales"][0]
    error = np.abs(counts - field(composite.lon, composite.lat)).values
    assert np.isfinite(error).all()
    assert error.max() < 60  # what about one kilometre makes at the steepest


def test_the_most_direct_daylit_view_wins_each_cell(tmp_path):
    later = TIME + timedelta(minutes=100)
    passes = [(TIME, (0, 45), 10_000), (later, (14, 45), 20_000)]
    alone = []
    for number, (when, centre, count) in enumerate(passes):
        where = in_daylight(real_swath(when, *centre, heading=180, scans=16))
        where.solar_zenith[:40] = 80 if number else 30
        variables = with_counts(np.full(where.lat.shape, count))
        for counts, _ in variables.values():
            counts[:, 100:120] = 65534 if number else counts[:, 100:120]  # two lost scans
        for folder in (f"pass {number}", "both"):
            write_granule(tmp_path / folder, when, where, variables)
        alone.append(composite_of(tmp_path / f"pass {number}", "3,44,11,46").load())
    both = composite_of(tmp_path / "both", "3,44,11,46").load()

    first, second = alone
    second_wins = second.view_zenith < first.view_zenith.fillna(99)
    overlap = first.view_zenith.notnull() & second.view_zenith.notnull()
    assert min((overlap & second_wins).sum(), (overlap & ~second_wins).sum()) > 10_000
    xr.testing.assert_equal(both, second.where(second_wins, first))
    assert both.solar_zenith.max() < 72.01
    assert both.modis_31.count() == both.view_zenith.count()
    assert (both.granule_start.values[second_wins] == np.datetime64(later)).all()


def test_swath_chips_are_the_granules_own_pixels_and_splits_share_no_ground(days, tmp_path):
    result = prepare_modis(days, tmp_path / "store", swath=True)
    chips, scene = allsky.open_store(tmp_path / "store"), allsky.read_scene(min(days.iterdir()))
    assert result["samples"] + sum(result["skipped"].values()) == 3 * 3 * 10
    cells = {}
    for chip in (chips.isel(chip=n) for n in range(chips.sizes["chip"])):
        row, column = np.argwhere((scene.lat == chip.lat).values & (scene.lon == chip.lon).values)[
            0
        ]
        own = scene[:, row - 63 : row + 65, column - 63 : column + 65]
        np.testing.assert_allclose(chip.chips, own, atol=0.0041)
        for cell in np.unique(own.lon // 5 + 1000 * ((90 - own.lat) // 5)):
            assert cells.setdefault(cell, chip.split.item()) == chip.split.item()
    assert len(set(cells.values())) > 1


def test_scans_without_geolocation_are_left_out(tmp_path):
    where = swath(TIME, 10, 45, scans=30)
    variables = weather(where)
    for field in where:
        field[-30:] = np.nan
    write_granule(tmp_path, TIME, where, variables)
    composite = composite_of(tmp_path, BOX)
    assert 200 < composite.modis_31.min() < composite.modis_31.max() < 320
    assert allsky.open_store(tmp_path / "chips.zarr").sizes["chip"] > 2


def test_a_damaged_mod03_is_set_aside_and_its_granule_kept(days, tmp_path):
    (damaged := tmp_path / "MOD03.A2020153.1030.061.1.hdf").write_bytes(b"cut short")
    result = prepare_modis([days, damaged], tmp_path / "store", bbox=BOX)
    assert (result["samples"], result["set_aside"]) == (36, [damaged.name])


def test_a_sampled_swath_gives_as_many_chips_as_asked(days, tmp_path):
    assert prepare_modis(days, tmp_path / "store", swath=True, chips=20)["samples"] == 20


def test_night_only_input_says_so(cli, tmp_path):
    night = next(real_data("modis/granules").glob("*.0050.*"))
    for mode in ([], ["--swath"]):
        status, _, error = cli("prepare", "modis", night, "--out", tmp_path / "store", *mode)
        assert status == 2
        assert "nothing passed the daylight rule" in error
    assert not list(tmp_path.iterdir())


def test_a_corrupt_granule_is_set_aside_and_too_many_stop_the_job(cli, days, tmp_path):
    folder = shutil.copytree(days, tmp_path / "in")
    first, second, third = sorted(folder.iterdir())
    first.write_bytes(first.read_bytes()[:1_000_000])
    arguments = ("prepare", "modis", folder, "--bbox", BOX, "--json", "--out")
    status, output, error = cli(*arguments, tmp_path / "store")
    assert (status, json.loads(output)["set_aside"]) == (0, [first.name])
    assert first.name in error
    assert json.loads(output)["samples"] == 24
    assert json.loads(cli(*arguments, tmp_path / "store")[1]) == json.loads(output) | {"added": 0}

    second.write_bytes(b"<html>Please log in</html>")
    status, _, error = cli(*arguments, tmp_path / "other")
    assert status == 2
    assert all(text in error for text in ("over 5%", first.name, second.name))

    shutil.copyfile(third, first)
    mended = prepare_modis([first, third], tmp_path / "store", bbox=BOX)
    assert (mended["added"], mended["set_aside"]) == (12, [])


def test_a_finished_day_takes_a_new_version_for_the_same_and_refuses_a_new_granule(days, tmp_path):
    granule = min(days.iterdir())
    prepare_modis(granule, tmp_path / "store", bbox=BOX)
    os.link(granule, newer := tmp_path / granule.name.replace("2020001", "2021001"))
    assert prepare_modis([granule, newer], tmp_path / "store", bbox=BOX)["added"] == 0
    os.link(granule, late := tmp_path / granule.name.replace("1030", "1035"))
    with pytest.raises(UserError, match=f"made without {late.name}"):
        prepare_modis(late, tmp_path / "store", bbox=BOX)
    with pytest.raises(UserError, match=r"--bbox 8,43,13,47.*--bbox 9,43,13,47"):
        prepare_modis(granule, tmp_path / "store", bbox="9,43,13,47")


@pytest.mark.parametrize("bbox", ["1,2,3", "0,50,10,40", "a,b,c,d", "5,0,5,10", "0,0,nan,10"])
def test_a_box_that_is_none_is_refused(days, tmp_path, bbox):
    with pytest.raises(UserError, match="--bbox"):
        prepare_modis(days, tmp_path / "store", bbox=bbox)


@pytest.mark.processes
def test_a_killed_job_run_again_gives_the_same_store_and_repeats_no_day(days, tmp_path):
    def options(name):
        return {"bbox": "0,42,20,48", "chips": 60, "composites": tmp_path / f"{name}-kept"}

    whole = prepare_modis(days, tmp_path / "whole", **options("whole"))
    folder, store = shutil.copytree(days, tmp_path / "in"), tmp_path / "killed"
    flags = [f"--{flag}={value}" for flag, value in options("killed").items()]
    command = [sys.executable, "-m", "allsky", "prepare", "modis", folder, "--out", store, *flags]
    with subprocess.Popen(command) as job:
        while not (store.exists() and read_record(store).length):
            assert job.poll() is None
            time.sleep(0.01)
        job.send_signal(signal.SIGKILL)
    finished = read_sources(store, read_record(store))
    assert 0 < len(finished) < 3
    for source in finished:
        (folder / source.files[0]).write_bytes(b"never read again")

    again = prepare_modis(folder, store, **options("killed"))
    assert again | {"path": "", "added": 0} == whole | {"path": "", "added": 0}
    xr.testing.assert_identical(allsky.open_store(store), allsky.open_store(tmp_path / "whole"))
    kept = sorted(path.name for path in (tmp_path / "killed-kept").iterdir())
    assert kept == [f"terra_2020-06-0{day}.zarr" for day in (1, 2, 3)]


@pytest.mark.processes
def test_the_job_on_ray_writes_the_same_store_and_feeds_pretraining(days, chip_store, tmp_path):
    def job(name, *arguments):
        command = [sys.executable, REPOSITORY / "jobs" / name, *map(str, arguments), "--json"]
        return json_from(subprocess.run(command, capture_output=True, text=True))

    options = {"bbox": "0,42,20,48", "chips": 100}
    flags = [f"--{flag}={value}" for flag, value in options.items()]
    on_ray = job("prepare_modis.py", days, "--out", tmp_path / "ray", *flags)
    assert on_ray["fingerprint"] == prepare_modis(days, tmp_path / "here", **options)["fingerprint"]

    changes = [f"{key}={value}" for key, value in MICRO.items()]
    stores = f"data.store={tmp_path / 'ray'},{chip_store}"
    card = allsky.load(
        job("pretrain_svtoa.py", stores, "cluster.workers=0", *changes)["folder"]
    ).card
    assert card.channels[0] == "modis_1"
    assert card.data_fingerprint == f"{on_ray['fingerprint']}+{read_record(chip_store).fingerprint}"
