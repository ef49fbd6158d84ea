import json
from datetime import datetime

import numpy as np
import pytest
import rasterio
import xarray as xr
from pyproj import CRS, Transformer
from rasterio.transform import Affine, rowcol
from rasterio.warp import transform
from satpy import Scene

from allsky import UserError, open_store
from allsky.api.inspect import inspect
from allsky.api.prepare import prepare_abi, prepare_labels, prepare_scenes
from allsky.demo.abi import write_scan
from allsky.demo.cloudsat import write_overpass
from allsky.prepare.places import Placer
from allsky.sources.label_rasters import period_in
from allsky.store.record import read_record, read_sources
from allsky.store.splits import COMPOSITE_GRID
from support import json_from, real_data, run_command

CLASSES = "10=water,20=forest,30=town"
IDS = np.array([10, 20, 30], np.uint8)
LAT, LON = np.arange(35, 50, 0.05), np.arange(-135, -115, 0.05)


def from_origin(west, north, width, height):
    return Affine(width, 0, west, 0, -height, north)


def geotiff(file, values, crs="EPSG:4326", grid=None, **options):
    """By default it covers the chips, and far beyond."""
    values = values if values.ndim == 3 else values[None]
    count, height, width = values.shape
    grid = grid or from_origin(-140, 60, 30 / width, 30 / height)
    with rasterio.open(
        file, "w", "GTiff", width, height, count, crs, grid, values.dtype, **options
    ) as dataset:
        dataset.write(values)
    return file


def constant(file, value=10, **options):
    return geotiff(file, np.full((8, 8), value, np.uint8), **options)


def labels_of(store, inputs, out, **options):
    prepare_labels(store, inputs, out, **options)
    return open_store(out).labels.values


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32610", "EPSG:3413", "EPSG:2927", "ESRI:54008"])
def test_classes_are_those_that_gdal_finds_under_each_pixel(four_chips, tmp_path, crs):
    store, lon, lat = four_chips
    x, y = (np.array(axis) for axis in transform("EPSG:4326", crs, lon.ravel(), lat.ravel()))
    ids = np.random.default_rng(0).choice(np.uint8([*IDS, 255]), (300, 300))
    grid = from_origin(x.min(), y.max(), np.ptp(x) / 350, np.ptp(y) / 290)  # short of the east
    file = geotiff(tmp_path / "cover.tif", ids, crs, grid, nodata=255)
    rows, columns = rowcol(grid, x, y)
    under = np.where(columns < 300, ids[rows.clip(0), columns.clip(0, 299)], 255)
    expected = np.where(under == 255, np.nan, under / 10 - 1).reshape(lon.shape)

    found = labels_of(store, file, tmp_path / "out", classes=CLASSES, static=True)
    assert (np.nan_to_num(found, nan=-1) != np.nan_to_num(expected, nan=-1)).sum() <= 2
    before, after = open_store(store), open_store(tmp_path / "out")
    xr.testing.assert_equal(after.chips, before.chips)  # with every coordinate, and the split
    assert read_record(tmp_path / "out").labels.class_ids == (10, 20, 30)


def latitude_field(kind):
    """A dataset whose `north` is each pixel's latitude."""
    if kind in ("regular", "0 to 360, descending and transposed"):
        north = xr.DataArray(LAT[:, None] + 0 * LON, {"lat": LAT, "lon": LON})
        if kind != "regular":
            north = north.assign_coords(lon=LON + 360)[::-1].T
        return xr.Dataset({"north": north})
    crs = CRS("+proj=lcc +lat_1=40 +lat_2=55 +lat_0=47 +lon_0=-100 +datum=WGS84")
    x, y = np.arange(-2600, -1200, 5.0), np.arange(-900, 500, 5.0)
    to_degrees = Transformer.from_crs(crs, 4326, always_xy=True)
    lon, lat = to_degrees.transform(*np.meshgrid(1000 * x, 1000 * y))
    if kind == "curvilinear":
        return xr.Dataset(
            {n: (("j", "i"), v) for n, v in {"north": lat, "lat": lat, "lon": lon}.items()}
        )
    return xr.Dataset(
        {"north": (("y", "x"), lat, {"grid_mapping": "crs"}), "crs": ((), 0, crs.to_cf())},
        {"x": ("x", x, {"units": "km"}), "y": ("y", y, {"units": "km"})},
    )


@pytest.mark.parametrize(
    "kind", ["regular", "0 to 360, descending and transposed", "projected", "curvilinear"]
)
def test_netcdf_is_placed_whatever_its_grid(four_chips, tmp_path, kind):
    store, _, lat = four_chips
    latitude_field(kind).to_netcdf(tmp_path / "field.nc")
    found = labels_of(store, tmp_path / "field.nc", tmp_path / "out", unit="deg", static=True)
    assert np.abs(found - lat).max() < 0.033  # half a pixel of the labels
    assert abs(np.mean(found - lat)) < 0.002


def test_a_finer_quantity_is_averaged_and_scaled(four_chips, tmp_path):
    store, lon, lat = four_chips
    noise = np.random.default_rng(0).choice(np.uint8([0, 200]), (1000, 1000))
    grid = from_origin(lon[0, 64, 40], lat[0, 40, 64], 0.001, 0.001)
    with rasterio.open(geotiff(tmp_path / "fine.tif", noise, grid=grid), "r+") as dataset:
        dataset.scales, dataset.units = [0.1], ["m"]
    found = labels_of(store, tmp_path / "fine.tif", tmp_path / "out", static=True)
    assert np.nanmean(found) == pytest.approx(10, abs=0.2) and np.nanstd(found) < 2
    assert read_record(tmp_path / "out").labels.unit == "m"


def test_the_nearest_time_is_taken_and_its_holes_stay(four_chips, tmp_path):
    times = np.datetime64("2020-06-01T19:40") + np.array([0, 15, 30], "timedelta64[m]")
    frames = np.broadcast_to(IDS[:, None, None], (3, len(LAT), len(LON))).astype(float)
    middle = float(np.median(four_chips[2]))
    frames[1, middle < LAT] = np.nan
    flags = {"flag_values": IDS, "flag_meanings": "water forest town"}
    cover = xr.DataArray(frames, {"time": times, "lat": LAT, "lon": LON}, attrs=flags)
    xr.Dataset({"cover": cover}).to_netcdf(file := tmp_path / "cover.nc")
    found = labels_of(four_chips[0], file, tmp_path / "out")
    assert set(found[np.isfinite(found)]) == {1} and np.isnan(found).any()
    assert read_record(tmp_path / "out").labels.classes == ("water", "forest", "town")
    with pytest.raises(UserError, match=r"do not overlap the imagery .* in time"):
        prepare_labels(four_chips[0], file, tmp_path / "other", max_gap_minutes=4)
    with pytest.raises(UserError, match="has 3 times"):
        prepare_labels(four_chips[0], file, tmp_path / "other", static=True)


def test_names_date_geotiffs_and_tiles_of_one_time_fill_each_other(four_chips, tmp_path):
    store, lon, _ = four_chips
    east = np.uint8(np.linspace(-140, -110, 300) > np.median(lon))[None].repeat(8, axis=0)
    geotiff(tmp_path / "a_2020-06-01.tif", 10 * east, nodata=0)
    geotiff(tmp_path / "b_20200601.tif", 20 * (1 - east), nodata=0)
    constant(tmp_path / "c_20200602T0000.tif", 30)
    found = labels_of(store, tmp_path, tmp_path / "out", classes=CLASSES, max_gap_minutes=600)
    assert set(found.ravel()) == {0, 1}


def test_a_chip_takes_its_commonest_class(cli, four_chips, tmp_path):
    ids = np.random.default_rng(0).choice(IDS, (900, 900), p=[0.2, 0.2, 0.6])
    file, out = geotiff(tmp_path / "cover.tif", ids), tmp_path / "out"
    flags = ("--static", "--classes", CLASSES, "--per", "chip", "--name", "land cover", "--json")
    status, output, _ = cli("prepare", "labels", four_chips[0], file, "--out", out, *flags)
    assert status == 0 and json.loads(output)["class_shares"]["town"] == 1
    assert open_store(out).labels.shape == (4,)
    assert inspect(out, tmp_path / "chips.png")["labels"].startswith("land_cover per chip")


def test_static_labels_are_split_by_ground_and_dated_ones_by_day(tmp_path):
    scan = write_scan(tmp_path / "abi", datetime(2020, 6, 1, 20), size_px=128)
    for day in range(1, 11):
        for file in scan if day > 1 else ():
            file.with_name(file.name.replace("2020153", f"2020{152 + day}")).symlink_to(file)
        constant(tmp_path / f"202006{day:02d}.tif")
    prepare_abi(tmp_path / "abi", store := tmp_path / "chips")
    files = sorted(tmp_path.glob("*.tif"))
    dated = prepare_labels(store, files, tmp_path / "dated", classes=CLASSES)
    assert (dated["split_by"], dated["splits"]) == (["date"], {"train": 8, "val": 1, "test": 1})
    static = prepare_labels(store, files[0], tmp_path / "static", classes=CLASSES, static=True)
    assert static["split_by"] == ["ground"] and max(static["splits"].values()) == 10


def test_static_labels_are_refused_on_ground_that_named_splits_share(tmp_path):
    for day, split in ((1, "train"), (2, "test")):
        write_scan(tmp_path / split, datetime(2020, 6, day, 20), seed=day, size_px=256)
        prepare_abi(tmp_path / split, tmp_path / "chips", split=split)
    with pytest.raises(UserError, match="same ground"):
        labels_of(
            tmp_path / "chips",
            constant(tmp_path / "a.tif"),
            tmp_path / "out",
            static=True,
            unit="K",
        )


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("burn_2019-05-12_1000m", "2019-05-12", "2019-05-12T23:59:59"),
        ("c_20190512_4326", "2019-05-12", "2019-05-12T23:59:59"),
        ("ndvi_2019-05-12_2019-05-20", "2019-05-12", "2019-05-20T23:59:59"),
        ("rain_20190512T1830Z", "2019-05-12T18:30", "2019-05-12T18:30"),
        ("rain_20190512183015_v2", "2019-05-12T18:30:15", "2019-05-12T18:30:15"),
    ],
)
def test_a_files_name_gives_its_period(name, start, end):
    assert period_in(name) == (datetime.fromisoformat(start), datetime.fromisoformat(end))


def test_a_chip_is_never_in_two_splits(four_chips, tmp_path):
    store, lon, lat = four_chips
    out, options = tmp_path / "out", {"classes": CLASSES, "static": True}
    small = constant(
        tmp_path / "test.tif", grid=from_origin(lon[3, 64, 64], lat[3, 64, 64], 0.01, 0.01)
    )
    assert prepare_labels(store, small, out, split="test", **options)["added"] == 1
    assert prepare_labels(store, small, out, split="test", **options)["added"] == 0
    result = prepare_labels(store, constant(tmp_path / "all.tif"), out, split="train", **options)
    assert result["splits"] == {"train": 3, "val": 0, "test": 1}


@pytest.mark.parametrize(
    ("make", "flags", "cause"),
    [
        (lambda f: constant(f, 99), [], "class id 99, which is not among the classes (10=water"),
        (lambda f: constant(f, 99), ["--ignore", 99], "no labelled pixel: 4"),
        (lambda f: constant(f, grid=from_origin(10, 50, 1, 1)), [], "longitudes 10.5 to 17.5"),
        (lambda f: constant(f, crs=None), [], "does not say where on Earth"),
        (lambda f: geotiff(f, np.ones((3, 8, 8), np.uint8)), [], "with --variable: 1, 2, 3"),
        (lambda f: f.write_text("not an image"), [], "cover.tif cannot be read"),
        (constant, ["--unit", "m"], "Give one"),
        (constant, ["--classes", "10=sea"], "an id or a name twice"),
        (constant, ["--classes", "sea=40"], "takes the id first"),
        (constant, ["--max-gap", "-1"], "--max-gap from 0"),
    ],
)
def test_mistakes_exit_2_and_leave_nothing(cli, four_chips, tmp_path, make, flags, cause):
    make(file := tmp_path / "cover.tif")
    common = ("--out", tmp_path / "out", "--static", "--classes", CLASSES)
    status, _, error = cli("prepare", "labels", four_chips[0], file, *common, *flags)
    assert status == 2 and cause in error
    assert list(tmp_path.iterdir()) == [file]


def test_what_files_and_stores_leave_unsaid_is_asked_for(four_chips, event_store, tmp_path):
    store, file, out = four_chips[0], constant(tmp_path / "cover.tif"), tmp_path / "out"
    options = {"classes": CLASSES, "static": True}
    with pytest.raises(UserError, match="has no time"):
        prepare_labels(store, file, out, classes=CLASSES)
    with pytest.raises(UserError, match="does not say what its numbers are"):
        prepare_labels(store, file, out, static=True)
    with pytest.raises(UserError, match="needs chips"):
        prepare_labels(event_store, file, out, **options)
    with pytest.raises(UserError, match="Choose another --out"):
        prepare_labels(store, file, store, **options)
    prepare_labels(store, file, out, **options)
    with pytest.raises(UserError, match="already has labels"):
        prepare_labels(out, file, tmp_path / "again", **options)


def test_another_imager_is_placed_by_its_tie_points_across_the_date_line(tmp_path):
    lat, lon = 60 - 0.02 * np.arange(128), 179 + 0.02 * np.arange(128)
    band = xr.DataArray(np.full((1, 128, 128), 280.0), attrs={"units": "K", "wavelength": 11.0})
    band = band.rename(dim_0="time", dim_1="lat", dim_2="lon")
    band = band.assign_coords(time=[np.datetime64("2020-06-01")], lat=lat, lon=lon)
    xr.Dataset({"window": band}).to_netcdf(tmp_path / "scene.nc")
    prepare_scenes(tmp_path / "scene.nc", store := tmp_path / "chips")
    columns = np.arange(18_000, dtype=np.float32)[None].repeat(2, axis=0)
    file = geotiff(tmp_path / "globe.tif", columns, grid=from_origin(-180.01, 90, 0.02, 90))
    (found,) = labels_of(store, file, tmp_path / "out", unit="1", static=True)
    np.testing.assert_array_equal(found, np.tile(np.rint((lon + 180) / 0.02) % 18_000, (128, 1)))


def test_composites_are_placed_exactly_and_ragged_ties_not_at_all():
    chip = {"grid": COMPOSITE_GRID, "block_row": 1, "block_column": 2}
    lon, lat = Placer(("modis_1",))(chip)
    assert (lon[0, 0], lat[0, 0]) == pytest.approx((-180 + 2.565, 90 - 1.285))
    ties = np.r_[0:128:16, 127]
    smooth = {"tie_lon": lon[np.ix_(ties, ties)], "tie_lat": lat[np.ix_(ties, ties)] - 80}
    np.testing.assert_allclose(Placer(())(chip | smooth), [lon, lat - 80], atol=1e-4)
    smooth["tie_lat"][4] += 0.02
    assert np.isnan(Placer(())(chip | smooth)).all()


def test_real_c13_equals_satpys_on_the_real_chips(tmp_path):
    folder = real_data("abi/night")
    prepare_abi(folder, store := tmp_path / "chips")
    prepare_labels(store, folder.parent, out := tmp_path / "out", variable="abi_c13")
    scene = Scene(reader="abi_l1b", filenames=list(folder.glob("*C13*")))
    scene.load(["C13"])
    kelvin, labelled = scene["C13"].values, open_store(out)
    chips = labelled[["grid", "block_row", "block_column"]]
    for number in (0, 20, labelled.sizes["chip"] - 1):
        chip = {
            name: values.item() for name, values in chips.isel(chip=number).reset_coords().items()
        }
        lon, lat = Placer(read_record(out).channels)(chip)
        columns, rows = scene["C13"].area.get_array_indices_from_lonlat(lon, lat)
        np.testing.assert_allclose(labelled.labels[number], kelvin[rows, columns], atol=0.01)
    # Otherwise the test chips would count as seen by a model trained on this store.
    before, after = (read_sources(path, read_record(path))[0] for path in (store, out))
    assert after.footprints[0].spared_grid == before.footprints[0].spared_grid == 2230


@pytest.mark.slow
@pytest.mark.processes
def test_ray_tasks_make_the_same_stores(four_chips, tmp_path):
    write_overpass(raw := tmp_path / "raw", datetime(2020, 6, 1, 20), size_px=256)
    latitude_field("projected").to_netcdf(file := tmp_path / "20200601.nc")
    for name, arguments in {
        "clouds": [raw],
        "labels": [four_chips[0], file, "--unit", "1"],
    }.items():
        command = ("prepare", name, *arguments, "--json", "--workers")
        here, on_ray = (
            json_from(run_command(*command, workers, "--out", tmp_path / f"{name}{workers}"))
            for workers in (0, 2)
        )
        assert here["samples"] and here["fingerprint"] == on_ray["fingerprint"]
