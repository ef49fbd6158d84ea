import shutil
from datetime import datetime

import netCDF4
import numpy as np
import pytest
import satpy

import allsky
from allsky.channels import ABI
from allsky.demo.abi import write_scan
from allsky.errors import UserError
from allsky.sources.abi import AbiReader
from allsky.sources.abi_files import find_scans
from allsky.sources.deflated import DeflatedRows, is_deflated
from support import real_data


@pytest.mark.parametrize("scan", ["day", "night"])
def test_a_real_scan_matches_satpys_own_resampling(scan):
    folder = real_data(f"abi/{scan}")
    ours = allsky.read_scene(folder, allow_missing=["abi_c02"])
    labels = {name: name[-3:].upper() for name in ABI if (scan, name) != ("day", "abi_c02")}
    theirs = satpy.Scene(filenames=[str(file) for file in folder.iterdir()], reader="abi_l1b")
    theirs.load(list(labels.values()))
    theirs = theirs.resample(theirs["C01"].attrs["area"], resampler="native")
    for name, label in labels.items():
        np.testing.assert_allclose(ours.sel(channel=name), theirs[label], atol=1e-4)
    lon, lat = theirs["C01"].attrs["area"].get_lonlats()
    np.testing.assert_allclose([ours.lat, ours.lon], [lat, lon], atol=1e-4)
    assert ours.sel(channel="abi_c02").isnull().all() == (scan == "day")


def test_negative_radiance_stays_a_cold_temperature_and_fill_stays_missing(day_scan):
    with netCDF4.Dataset(next(day_scan.glob("*C07*")), "a") as file:
        file.set_auto_maskandscale(False)
        file["Rad"][0, :2] = [0, file["Rad"]._FillValue]
    kelvin = allsky.read_scene(day_scan).sel(channel="abi_c07").values
    assert 150 < kelvin[0, 0] < 200
    assert np.isnan(kelvin[:2, 2:4]).all()
    assert np.isnan(kelvin).sum() == 4


def test_strips_that_start_on_odd_rows_agree_with_the_whole(abi_files):
    reader = AbiReader(find_scans(abi_files / "day")[0])
    for name in ("abi_c02", "abi_c03", "abi_c14"):
        whole = reader.read(name, 0, reader.height)
        np.testing.assert_array_equal(reader.read(name, 33, 100), whole[33:100])


def test_a_missing_channel_is_named_with_its_scan(abi_files):
    with pytest.raises(UserError, match=r"G17_RadM1_s20201540900000.*lacks abi_c02.*allow-missing"):
        allsky.read_scene(abi_files / "night")


def test_two_scans_are_not_one_scene(abi_files):
    with pytest.raises(UserError, match="2 scans"):
        allsky.read_scene(abi_files)


def test_scans_in_one_folder_are_told_apart_by_start_and_sector(tmp_path):
    for minute in (0, 1):
        files = write_scan(tmp_path, datetime(2020, 1, 1, 0, minute), size_px=8)
    for file in files:
        shutil.copy(file, tmp_path / file.name.replace("RadM1", "RadM2"))
    reprocessed = tmp_path / f"{files[0].name.split('_c')[0]}_c20210010000000.nc"
    shutil.copy(files[0], reprocessed)
    (tmp_path / "notes.txt").write_text("a stray file")
    scans = find_scans(tmp_path)
    assert [len(scan.files) for scan in scans] == [14, 14, 14]
    assert scans[1].files["abi_c01"] == reprocessed


@pytest.mark.parametrize("kept_share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(day_scan, kept_share):
    file = next(day_scan.glob("*C14*"))
    file.write_bytes(file.read_bytes()[: int(kept_share * file.stat().st_size)])
    with pytest.raises(UserError, match=f"{file.name} cannot be read"):
        allsky.read_scene(day_scan)


def test_a_channel_of_other_ground_is_refused(day_scan, tmp_path):
    elsewhere = write_scan(
        tmp_path / "b", datetime(2020, 6, 1, 20), size_px=512, corner_px=(900, 6272)
    )
    shutil.copy(elsewhere[13], day_scan)
    with pytest.raises(UserError, match="covers other ground"):
        allsky.read_scene(day_scan)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": False}, {"endian": "big"}])
def test_the_fast_inflater_reads_what_netcdf_reads(tmp_path, options):
    with netCDF4.Dataset(tmp_path / "image.nc", "w") as file:
        axes = [file.createDimension(name, size) for name, size in (("y", 50), ("x", 37))]
        dtype = ">i2" if "endian" in options else "i2"
        image = file.createVariable(
            "v", dtype, axes, zlib=True, chunksizes=(16, 10), fill_value=7, **options
        )
        image[:30] = np.random.default_rng(0).integers(0, 16000, (30, 37))  # the rest is unwritten
        assert is_deflated(image.filters())
        expected = image[:].filled()
    fast = DeflatedRows(tmp_path / "image.nc", "v")
    for rows in (slice(0, 5), slice(5, 40), slice(47, 60), slice(3, 4)):
        np.testing.assert_array_equal(fast[rows], expected[rows])
