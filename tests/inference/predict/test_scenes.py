"""Models of chips, on imagers' scenes."""

import json
import subprocess
import sys
from datetime import datetime

import netCDF4
import numpy as np
import pytest
import rasterio
import torch
import xarray as xr
from pyproj import CRS, Transformer
from rasterio.vrt import WarpedVRT

import allsky
from allsky.api.predict import predict
from allsky.demo.abi import write_scan
from allsky.demo.modis import write_day
from allsky.demo.noise import smooth_noise
from allsky.inference.predict.product import Quality
from allsky.store.record import Labels
from predictions import flagged, predicted, refused, saved_model
from support import REPOSITORY, json_from, real_data

DAY, NIGHT = datetime(2020, 6, 1, 20), datetime(2020, 6, 2, 9)
CLASSES = {"classes": ("open water", "ice", "land"), "class_ids": (10, 20, 30)}
THERMAL = ("abi_c14", "abi_c15")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model") / "all", solar_zenith=(0, 72))


@pytest.fixture(scope="module")
def thermal(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model") / "thermal", THERMAL)


@pytest.fixture
def scan(tmp_path):
    write_scan(tmp_path / "scan", DAY, size_px=200)
    return tmp_path / "scan"


def gdal_lon_lat(file, variable):
    with rasterio.open(f"netcdf:{file}:{variable}") as raster:
        rows, columns = np.indices(raster.shape) + 0.5
        to_degrees = Transformer.from_crs(raster.crs.to_wkt(), "EPSG:4326", always_xy=True)
        return raster.read(1), *to_degrees.transform(*(raster.transform @ (columns, rows)))


def own_scene(size_px=140, **attributes):
    field = 270 + 10 * smooth_noise(size_px, 1.5, 0)
    bands = {"IR_108": 10.8, "IR_120": 12.0}
    degrees = np.arange(size_px) / 100
    return xr.Dataset(
        {
            name: (("lat", "lon"), field, {"units": "K", "wavelength": um} | attributes)
            for name, um in bands.items()
        },
        {"lat": 40 + degrees, "lon": 179.5 + degrees, "time": DAY},
    )


def test_one_tile_gives_the_model_s_own_embedding(model, tmp_path):
    write_scan(tmp_path / "scan", DAY, size_px=128)
    output = predicted(model, tmp_path / "scan", tmp_path / "out.nc")
    x = torch.tensor(allsky.read_scene(tmp_path / "scan").values)[None]
    np.testing.assert_allclose(output.embedding, allsky.load(model).embed(x).detach(), atol=1e-4)
    assert output.time.values == np.datetime64(DAY)
    assert not output.quality.any()
    assert output.result["synthetic"] and "synthetic" in output.attrs


@pytest.mark.parametrize("task, variable", [("reconstruction", "abi_c14"), (None, "embedding")])
def test_gdal_and_xarray_place_an_abi_scan_alike(thermal, scan, tmp_path, task, variable):
    output = predicted(thermal, scan, tmp_path / "out.nc", task=task)
    values, lon, lat = gdal_lon_lat(tmp_path / "out.nc", variable)
    np.testing.assert_array_equal(values, output[variable].values.reshape(-1, *values.shape)[0])
    np.testing.assert_allclose([lon, lat], [output.lon, output.lat], atol=2e-3)
    scene = allsky.read_scene(scan)
    if task:
        np.testing.assert_allclose([lon, lat], [scene.lon, scene.lat], atol=1e-5)
    else:
        assert lat[2, 1] == pytest.approx(scene.lat[79:81, 47:49].mean().item(), abs=1e-4)
        assert flagged(output, Quality.PADDED)[0].sum() == 13


@pytest.mark.slow
def test_the_real_night_scan_lies_where_satpy_puts_it_and_is_flagged(tmp_path):
    import satpy

    files = real_data("abi/night")
    model = saved_model(tmp_path / "model", ("abi_c14",), solar_zenith=(0, 72))
    output = predicted(model, files, tmp_path / "out.nc", task="reconstruction", overlap=0)
    scene = satpy.Scene([str(file) for file in files.glob("*C01_*")], reader="abi_l1b")
    scene.load(["C01"])
    _, *degrees = gdal_lon_lat(tmp_path / "out.nc", "abi_c14")
    np.testing.assert_allclose(degrees, scene["C01"].attrs["area"].get_lonlats(), atol=1e-3)
    assert flagged(output, Quality.SUN_OUT_OF_RANGE).all()


def test_scans_of_one_sector_share_a_time_axis_and_night_is_flagged(model, scan, tmp_path):
    write_scan(scan, NIGHT, size_px=200)
    output = predicted(model, scan, tmp_path / "out.nc", plot=tmp_path / "out.png")
    assert list(output.time.values) == [np.datetime64(DAY), np.datetime64(NIGHT)]
    assert flagged(output, Quality.SUN_OUT_OF_RANGE).mean(axis=(1, 2)).tolist() == [0, 1]
    assert "solar zenith" in output.attrs["comment"]
    assert (tmp_path / "out.png").stat().st_size > 10_000


def test_other_ground_gets_a_group_and_space_has_no_position(thermal, scan, tmp_path):
    write_scan(scan, NIGHT, size_px=200, corner_px=(1500, 1500))
    result = predict(thermal, scan, tmp_path / "out.nc")
    with xr.open_datatree(tmp_path / "out.nc") as tree:
        assert list(tree.children) == result["groups"]
        inland, limb = (tree[name] for name in result["groups"])
        assert inland.lat.notnull().all()
        assert 0 < limb.lat.isnull().mean() < 1


@pytest.mark.parametrize("task, cell_px", [("reconstruction", 1), ("embedding", 32)])
def test_missing_pixels_come_out_missing(thermal, scan, tmp_path, task, cell_px):
    with netCDF4.Dataset(next(scan.glob("*C15_*")), "a") as file:
        file["Rad"][32:48, 16:32] = np.ma.masked
    hole = np.zeros((200, 200), bool)
    hole[64:96, 32:64] = True
    hole = hole[::cell_px, ::cell_px]
    output = predicted(thermal, scan, tmp_path / "out.nc", task=task)
    first = output[output.result["variables"][0]]
    assert (first.isnull().values == hole).all()
    assert (flagged(output, Quality.MISSING) == hole).all()
    assert "--allow-missing abi_c15" in output.attrs["comment"]

    allowed = predicted(thermal, scan, tmp_path / "b.nc", task=task, allow_missing=["abi_c15"])
    assert allowed[first.name].notnull().all()
    assert (flagged(allowed, Quality.BAND_MISSING) == hole).all()
    if task == "reconstruction":
        assert (allowed.abi_c15.isnull().values == hole).all()


def test_an_absent_band_is_refused_only_if_the_model_needs_it(model, thermal, scan, tmp_path, cli):
    next(scan.glob("*C02_*")).unlink()
    assert "--allow-missing abi_c02" in refused(cli, tmp_path, model, scan)
    assert not predicted(thermal, scan, tmp_path / "a.nc").quality[0, :6, :6].any()
    output = predicted(model, scan, tmp_path / "b.nc", allow_missing=["abi_c02"])
    assert flagged(output, Quality.BAND_MISSING).all() and output.embedding.notnull().all()


@pytest.mark.parametrize("extent, side", [("pixel", 200), ("chip", 2)])
def test_a_label_map_holds_the_user_s_class_ids(scan, tmp_path, extent, side):
    labels = Labels(name="land cover", extent=extent, **CLASSES)
    model = saved_model(tmp_path / "model", THERMAL, labels)
    output = predicted(model, scan, tmp_path / "out.nc", plot=tmp_path / "out.png")
    chances = output.land_cover_probability
    assert chances.shape == (1, 3, side, side)
    np.testing.assert_allclose(chances.sum("class"), 1, atol=1e-5)
    np.testing.assert_array_equal(output.land_cover, chances.idxmax("class"))
    assert output.land_cover.flag_meanings == "open_water ice land"
    values, _, lat = gdal_lon_lat(tmp_path / "out.nc", "land_cover")
    np.testing.assert_array_equal(values, output.land_cover[0])
    np.testing.assert_allclose(lat, output.lat, atol=0.02)


def test_a_regression_keeps_its_unit_and_a_taken_name_is_changed(scan, tmp_path):
    model = saved_model(tmp_path / "model", THERMAL, Labels(name="lat", extent="pixel", unit="km"))
    output = predicted(model, scan, tmp_path / "out.nc")
    x = torch.tensor(allsky.read_scene(scan).sel(channel=list(THERMAL)).values[None, :, :128, :128])
    alone = allsky.load(model).predict(x).detach()[0, 0, :72, :72]
    np.testing.assert_allclose(output.predicted_lat[0, :72, :72], alone, atol=1e-4)
    assert output.predicted_lat.units == "km"


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_gdal_warps_a_modis_swath_by_its_positions(thermal, tmp_path):
    granule = write_day(tmp_path / "modis", 1, scans=3)[0]
    output = predicted(thermal, granule, tmp_path / "out.nc", task="reconstruction", overlap=0)
    scene = allsky.read_scene(granule)
    np.testing.assert_allclose([output.lon, output.lat], [scene.lon, scene.lat], atol=1e-5)
    assert output.result["variables"] == ["modis_31", "modis_32"]
    assert flagged(output, Quality.PADDED).all()
    with netCDF4.Dataset(tmp_path / "out.nc", "a") as file:
        file["modis_31"][0] = file["lat"][:]
    with (
        rasterio.open(f"netcdf:{tmp_path}/out.nc:modis_31") as swath,
        WarpedVRT(swath, src_crs="EPSG:4326", crs="EPSG:4326") as warped,
    ):
        carried = warped.read(1, masked=True)
        _, lat = warped.transform @ tuple(np.indices(carried.shape)[::-1] + 0.5)
    assert carried.count() > 1000
    assert np.abs(carried - lat).mean() < 0.02


@pytest.mark.slow
def test_a_real_modis_subset_narrower_than_a_tile(tmp_path):
    granule = next(real_data("modis/granules").glob("*.0140.*"))
    model = saved_model(tmp_path / "model", ("modis_31",))
    output = predicted(model, granule, tmp_path / "out.nc", plot=tmp_path / "out.png")
    assert output.embedding.shape[2:] == (64, 1) and output.embedding.notnull().all()
    lon = allsky.read_scene(granule, ["modis_21"]).lon[15::32, -1]
    assert np.abs((output.lon.values[: len(lon), 0] - lon.values + 180) % 360 - 180).max() < 0.5


def test_a_cf_scene_is_matched_by_wavelength_and_keeps_its_axes(thermal, tmp_path):
    scene = own_scene()
    scene.IR_120[3, 5] = 900
    scene.to_netcdf(tmp_path / "own.nc")
    output = predicted(thermal, tmp_path / "own.nc", tmp_path / "out.nc", task="reconstruction")
    xr.testing.assert_allclose(output.lat.variable, scene.lat[::-1].variable)
    odd = output.quality.where(output.quality == Quality.VALUE_OUT_OF_RANGE.value, drop=True)
    assert (odd.lat.item(), odd.lon.item()) == pytest.approx((40.03, 179.55))
    _, lon, lat = gdal_lon_lat(tmp_path / "out.nc", "ir_108")
    assert (lon[0, 0], lat[0, 0]) == pytest.approx((179.5, 41.39))


@pytest.mark.slow
def test_a_scene_from_satpy_keeps_its_projection(thermal, scan, tmp_path):
    theirs = predicted(thermal, scan, tmp_path / "out.nc", reader="abi_l1b", task="reconstruction")
    _, lon, lat = gdal_lon_lat(tmp_path / "out.nc", "abi_c14")
    scene = allsky.read_scene(scan).coarsen(y=2, x=2).mean()
    np.testing.assert_allclose([lon, lat], [scene.lon, scene.lat], atol=1e-3)
    assert CRS.from_cf(theirs.crs.attrs).to_cf()["grid_mapping_name"] == "geostationary"


def test_bad_input_exits_2_and_says_why(thermal, scan, tmp_path, cli):
    own_scene(units="mW m-2").to_netcdf(tmp_path / "radiance.nc")
    own_scene().drop_vars("IR_120").to_netcdf(tmp_path / "one.nc")
    own_scene(wavelength=6.2).to_netcdf(tmp_path / "vapour.nc")
    own_scene(wavelength="").to_netcdf(tmp_path / "unsaid.nc")
    for arguments, words in [
        ([tmp_path / "radiance.nc"], "IR_108 in 'mW m-2'"),
        ([tmp_path / "one.nc"], "lacks abi_c15"),
        ([tmp_path / "vapour.nc"], "abi_c14 (11.2 µm, K)"),
        ([tmp_path / "unsaid.nc"], "--bands"),
        ([tmp_path / "nowhere"], "does not exist"),
        ([scan, "--task", "embeddings"], "Did you mean 'embedding'"),
        ([scan, "--at", "latest"], "--at is for models of frames"),
        ([scan, "--line", "0,0 1,1"], "models of curtains"),
        ([scan, "--overlap", "32"], "share of a tile"),
        ([scan, "--allow-missing", "c15"], "Unknown channel"),
        ([scan, "--plot", "map.txt"], "--plot"),
    ]:
        assert words in refused(cli, tmp_path, thermal, *arguments)
    damaged = next(scan.glob("*C14_*"))
    damaged.write_bytes(damaged.read_bytes()[:5000])
    assert damaged.name in refused(cli, tmp_path, thermal, scan)


def test_nothing_is_overwritten_or_left_half_written(thermal, scan, tmp_path, cli):
    out, plot = tmp_path / "out.nc", tmp_path / "kept.png"
    plot.write_text("kept")
    assert "already exists" in refused(cli, tmp_path, thermal, scan, "--plot", plot)
    with pytest.raises(allsky.UserError, match="already exists"):
        predict(thermal, scan, out, progress=lambda *_: out.write_text("kept"))
    assert cli("predict", thermal, scan, "--out", out)[0] == 2
    assert out.read_text() == plot.read_text() == "kept"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.png", "out.nc", "scan"]


@pytest.mark.processes
def test_without_workers_no_cluster_library_is_imported(thermal, scan, tmp_path):
    arguments = ["predict", thermal, scan, "--out", tmp_path / "out.nc", "--json"]
    command = [sys.executable, "-X", "importtime", "-m", "allsky", *arguments]
    finished = subprocess.run(
        [*command, "--plot", tmp_path / "a.png"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "torch" in imported and not imported & {"ray", "mlflow", "deepspeed"}
    assert json.loads(finished.stdout)["tiles"] == 4


@pytest.mark.processes
@pytest.mark.slow
def test_the_job_on_ray_writes_the_same(thermal, tmp_path):
    write_scan(tmp_path / "scan", DAY, size_px=300)
    arguments = [thermal, tmp_path / "scan", "--task", "reconstruction", "--workers", "2", "--json"]
    command = [
        sys.executable,
        REPOSITORY / "jobs/predict.py",
        *arguments,
        "--out",
        tmp_path / "a.nc",
    ]
    assert json_from(subprocess.run(command, capture_output=True, text=True))["tiles"] == 9
    alone = predicted(thermal, tmp_path / "scan", tmp_path / "b.nc", task="reconstruction")
    xr.testing.assert_allclose(xr.load_dataset(tmp_path / "a.nc"), alone, atol=1e-3)
