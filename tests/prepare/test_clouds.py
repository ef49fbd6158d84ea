import gzip
import json
import shutil
from datetime import datetime, timedelta

import netCDF4
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyhdf.HDF import HDF
from pyhdf.SD import SD
from pyhdf.VS import VS
from pyproj import CRS, Transformer

from allsky import UserError, open_store
from allsky.api.inspect import inspect
from allsky.api.prepare import prepare_clouds
from allsky.demo.abi import write_scan
from allsky.demo.cloudsat import write_orbit, write_overpass
from allsky.demo.stores import demo_store
from allsky.sources.abi import FixedGrid
from allsky.sources.cloudsat import RADAR, curtain, find_orbits, read_profiles
from allsky.store.record import read_record, read_sources
from allsky.store.splits import overlaps
from support import real_data

NOON = datetime(2020, 6, 1, 20)
CORNER = (3072, 6272)
RAYS = 182


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    write_scan(folder, NOON, size_px=256, corner_px=CORNER)
    return folder


def orbit_over(folder, start=NOON, column=128, northward=True, **options):
    """Two curtains, with one layer from 1 km to a top that rises along the orbit."""
    rows = 37.0 + np.arange(RAYS)[:: -1 if northward else 1]
    lon_lat = FixedGrid(-137).lon_lat(rows + CORNER[0], np.full(RAYS, column + CORNER[1]))
    layers = np.stack([np.ones(RAYS), 2 + np.arange(RAYS) / 12], axis=-1)[:, None]
    return write_orbit(folder, start, lon_lat, layers, **options)


@pytest.fixture(scope="module")
def real_orbit(tmp_path_factory):
    """The gzipped file, and its fields as pyhdf reads them."""
    (packed,) = real_data("cloudsat").glob("*.gz")
    plain = tmp_path_factory.mktemp("real") / "orbit.hdf"
    plain.write_bytes(gzip.decompress(packed.read_bytes()))
    arrays, tables = SD(str(plain)), VS(HDF(str(plain)))
    names = ("Latitude", "Longitude", "DEM_elevation", "Data_quality", "CloudLayer")
    fields = {name: np.ravel(tables.attach(name)[:]) for name in names}
    return packed, fields | {name: arrays.select(name)[:] for name in arrays.datasets()}


def by_hand(fields, ray):
    column = np.zeros(40)
    for layer in range(fields["CloudLayer"][ray]):
        base, top = fields["CloudLayerBase"][ray, layer], fields["CloudLayerTop"][ray, layer]
        column[int(2 * base) : int(2 * top) + 1] = 1
    column[: max(0, fields["DEM_elevation"][ray]) // 500] = np.nan
    return column * (np.nan if fields["Data_quality"][ray] else 1)


def test_the_real_orbit_matches_its_layer_tables_and_its_range_bins(real_orbit):
    file, fields = real_orbit
    cloud = read_profiles(*find_orbits(file)).cloud
    np.testing.assert_array_equal(cloud, [by_hand(fields, ray) for ray in range(36_950)])
    assert np.isfinite(cloud[:, -1]).sum() == 20_853

    # The file also classes each 240 m range bin, in bits 1 to 4.
    rays, bins = np.nonzero((fields["cloud_scenario"] >> 1) & 15)
    levels = fields["Height"][rays, bins] // 500
    ours = cloud[rays, levels.clip(0, 39)][(levels >= 0) & (levels < 40)]
    assert len(ours) > 100_000 and (ours == 1).all()


def test_profiles_of_the_real_track_land_where_pyproj_puts_them(real_orbit, tmp_path):
    file, fields = real_orbit
    lon, lat = fields["Longitude"], fields["Latitude"]
    corner = [int(px) // 2 * 2 - 256 for px in FixedGrid(-75).pixels(lon[16_000], lat[16_000])]
    files = write_scan(
        tmp_path / "abi",
        datetime(2019, 1, 2, 18, 40),
        size_px=512,
        corner_px=corner,
        satellite="G16",
        grid_lon=-75,
    )
    with netCDF4.Dataset(files[2], "r+") as c03:
        mapping = c03["goes_imager_projection"].__dict__
        x, y = Transformer.from_crs(4326, CRS.from_cf(mapping), always_xy=True).transform(lon, lat)
        x_m, y_m = (
            c03[axis][:].astype(float) * mapping["perspective_point_height"] for axis in "xy"
        )
        rows, columns = (y - y_m[0]) / np.diff(y_m).mean(), (x - x_m[0]) / np.diff(x_m).mean()
        # Each pixel's value spells out where it is.
        c03["Rad"].set_auto_maskandscale(False)
        c03["Rad"][:] = 20 * (np.arange(512)[:, None] % 25 * 25 + np.arange(512) % 25)
        percent = 100 * np.pi / float(c03["esun"][...])
        scale, offset = c03["Rad"].scale_factor * percent, c03["Rad"].add_offset * percent

    assert prepare_clouds([tmp_path / "abi", file], tmp_path / "out")["samples"] >= 4
    store, worst_px = open_store(tmp_path / "out"), 0
    for number in range(store.sizes["chip"]):
        chip = store.isel(chip=number)
        rays = [np.flatnonzero(lat == degrees)[0] for degrees in chip.track_lat.values]
        np.testing.assert_array_equal(chip.labels, [by_hand(fields, ray) for ray in rays])
        code = np.rint((chip.chips.sel(channel="abi_c03").values[0, 0] - offset) / scale / 20)
        for found, first, expected in zip(
            (chip.track_y, chip.track_x), divmod(code, 25), (rows, columns), strict=True
        ):
            worst_px = max(worst_px, np.abs((found + first - expected[rays] + 12) % 25 - 12).max())
    assert worst_px < 0.01
    assert np.isnan(store.labels[..., 0]).any()  # the Andes


@given(st.lists(st.tuples(st.floats(0, 24), st.floats(0, 6)), max_size=4), st.floats(-0.4, 6))
def test_a_bin_is_cloud_if_a_layer_touches_it_and_unlabelled_if_underground(layers, ground_km):
    base, depth = np.array([*layers, (-99, 0)]).T
    (column,) = curtain(base[None], (base + depth)[None], np.array([ground_km]))
    for level, value in enumerate(column):
        low, high = level / 2, (level + 1) / 2
        touched = any(bottom < high and bottom + thick >= low for bottom, thick in layers)
        assert np.isnan(value) if high <= ground_km else value == touched


@pytest.mark.parametrize("northward", [True, False])
def test_curtains_run_down_the_chip_and_mask_bad_rays(scan, tmp_path, northward):
    quality = np.where(np.arange(RAYS) == 10, 91, 0)
    orbit = orbit_over(tmp_path, northward=northward, quality=quality, elevation_m=700)
    prepare_clouds([scan, orbit], tmp_path / "out")
    first = open_store(tmp_path / "out").isel(chip=0)
    np.testing.assert_allclose(first.track_y, 19 + np.arange(91), atol=0.01)
    np.testing.assert_allclose(first.track_x, 64, atol=0.01)
    along_orbit = first.labels.values[:: -1 if northward else 1]
    assert np.isnan(along_orbit[10]).all()
    np.testing.assert_array_equal(along_orbit[0, :6], [np.nan, 0, 1, 1, 1, 0])
    assert np.nansum(along_orbit[90]) == 18
    assert 180 < first.view_azimuth < 220 and 20 < first.view_zenith < 35
    assert abs(first.time_gap) < 0.5 and first.orbit == 1


def test_the_nearest_scan_is_taken_and_running_again_adds_nothing(scan, tmp_path):
    orbit = orbit_over(tmp_path, NOON + timedelta(minutes=4))
    assert prepare_clouds([scan, orbit], tmp_path / "early")["added"] == 2
    write_scan(tmp_path / "abi", NOON + timedelta(minutes=5), size_px=256, corner_px=CORNER)
    inputs = [scan, tmp_path / "abi", orbit]
    assert prepare_clouds(inputs, tmp_path / "early")["added"] == 0
    prepare_clouds(inputs, tmp_path / "out")
    assert (open_store(tmp_path / "out").time == np.datetime64("2020-06-01T20:05")).all()


@pytest.mark.parametrize(
    ("orbit", "flags", "cause"),
    [
        ({"start": NOON + timedelta(days=1)}, [], "never meet in time"),
        ({"start": NOON - timedelta(minutes=20)}, [], "over 7.5 minutes"),
        ({"column": 900}, [], "outside the scans' sectors: 2"),
        ({}, ["--max-view-zenith", 10], "viewed at over 10°"),
        ({"quality": 91}, [], "with an unplaced one: 2"),
        ({}, ["--max-gap", "nan"], "--max-gap takes"),
        ({}, ["--stride", 0], "--stride takes"),
    ],
)
def test_an_orbit_and_scans_that_never_meet_say_why(cli, scan, tmp_path, orbit, flags, cause):
    out = tmp_path / "out"
    status, _, error = cli(
        "prepare", "clouds", scan, orbit_over(tmp_path, **orbit), "--out", out, *flags
    )
    assert status == 2 and cause in error
    assert not out.exists()


def test_night_is_kept_only_when_asked_for(cli, tmp_path):
    write_overpass(tmp_path / "in", datetime(2020, 6, 1, 9), size_px=256)
    command = ("prepare", "clouds", tmp_path / "in", "--out", tmp_path / "out", "--json")
    assert "(--night)" in cli(*command)[2]
    status, output, error = cli(*command, "--night")
    assert status == 0 and json.loads(output)["split_by"] == ["orbit"]
    assert "No chip is in val or test" in error


def test_a_test_orbit_is_unseen_by_a_model_of_that_days_other_orbits(scan, tmp_path):
    orbits = [orbit_over(tmp_path, number=number) for number in (6, 7)]
    prepare_clouds([scan, *orbits], out := tmp_path / "out")
    store, (training, _) = open_store(out), read_sources(out, read_record(out))
    assert list(store.split.values) == ["train", "train", "test", "test"]
    seen = overlaps({name: store[name].values for name in store.coords}, training.footprints)
    assert list(seen) == [True, True, False, False]


def test_the_two_products_are_never_pooled(scan, tmp_path):
    lidar, radar = orbit_over(tmp_path), orbit_over(tmp_path, number=2, product=RADAR)
    with pytest.raises(UserError, match="each product a store of its own"):
        prepare_clouds([scan, lidar, radar], tmp_path / "out")
    prepare_clouds([scan, lidar], tmp_path / "out")
    with pytest.raises(UserError, match="from 2B-CLDCLASS-LIDAR, and these are"):
        prepare_clouds([scan, radar], tmp_path / "out")


def test_absent_and_damaged_input_is_named(scan, tmp_path):
    with pytest.raises(UserError, match="Found no CloudSat files"):
        prepare_clouds(scan, tmp_path / "out")
    orbit = orbit_over(tmp_path)
    packed = orbit.with_suffix(".hdf.gz")
    packed.write_bytes(gzip.compress(orbit.read_bytes()[:3000]))
    orbit.write_bytes(orbit.read_bytes()[:3000])
    for file in (orbit, packed):
        with pytest.raises(UserError, match=f"{file.name} cannot be read"):
            prepare_clouds([scan, file], tmp_path / "out")
    lacking = shutil.copytree(scan, tmp_path / "abi", ignore=shutil.ignore_patterns("*C02*"))
    with pytest.raises(UserError, match="--allow-missing abi_c02"):
        prepare_clouds([lacking, orbit], tmp_path / "out")


@pytest.mark.slow
def test_the_demo_is_split_by_day_and_its_labels_follow_its_imagery(tmp_path):
    path = demo_store("clouds")
    store, record = open_store(path), read_record(path)
    assert record.synthetic and record.split_rule == "date" and all(record.counts.values())
    rows, columns = (np.rint(track.values).astype(int) for track in (store.track_y, store.track_x))
    red = store.chips.sel(channel="abi_c02").values[np.arange(len(rows))[:, None], rows, columns]
    assert ((red > 37) == (store.labels == 1).any("height")).mean() > 0.95

    assert 0 < inspect(path, tmp_path / "store.png")["class_shares"]["cloud"] < 0.5
    orbit = inspect(min(path.with_suffix("").glob("*.hdf")), tmp_path / "orbit.png")
    assert (orbit["synthetic"], orbit["good_rays"]) == (True, 511)
    assert len(list(tmp_path.glob("*.png"))) == 2
