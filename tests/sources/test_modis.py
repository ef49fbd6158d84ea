import os
import shutil
from datetime import datetime

import numpy as np
import pytest
import satpy
from pyhdf.SD import SD, SDS

import allsky
from allsky.channels import MODIS
from allsky.demo.modis import swath, weather, write_granule
from allsky.errors import UserError
from allsky.sources.hdf4 import checking
from allsky.sources.modis_files import find_granules
from granules import distance_km, real_swath, with_counts
from support import real_data

TIME = datetime(2020, 6, 1, 10, 30)
# The paper's wavenumber in cm⁻¹, slope and intercept.
THERMAL = {
    27: (1477.967, 0.9994877, 0.2204921),
    28: (1362.737, 0.9994918, 0.2046087),
    29: (1173.190, 0.9995495, 0.1599191),
    30: (1027.715, 0.9997398, 0.08253401),
    31: (908.0884, 0.9995608, 0.1302699),
    32: (831.5399, 0.9997256, 0.07181833),
    33: (748.3394, 0.9999160, 0.01972608),
}


def real_granule(stamp):
    return next(real_data("modis/granules").glob(f"*.{stamp}.*"))


def by_the_paper(file, band):
    """Counts, uncertainty and equations 1 to 4 as a function, in float64."""
    for name in (name for name in file.datasets() if name.endswith(("RefSB", "Emissive"))):
        header = file.select(name).attributes()
        if str(band) in (names := header["band_names"].split(",")):
            place = names.index(str(band))
            break

    def calibrate(counts):
        kind = "radiance" if band in THERMAL else "reflectance"
        value = (counts - header[f"{kind}_offsets"][place]) * header[f"{kind}_scales"][place]
        if band not in THERMAL:
            return 100 * value
        (wavenumber, slope, intercept), h, c, k = (
            THERMAL[band],
            6.6260755e-34,
            2.9979246e8,
            1.380658e-23,
        )
        metres = 1 / (100 * wavenumber)
        kelvin = h * c / k / (metres * np.log(1 + 2 * h * c**2 / (1e6 * value * metres**5)))
        return (kelvin - intercept) / slope

    return (
        file.select(name)[place].astype(float),
        file.select(f"{name}_Uncert_Indexes")[place],
        calibrate,
    )


@pytest.mark.parametrize("stamp", ["0050", "0105", "0130", "0135", "0140"])
def test_real_granules_follow_the_papers_equations_and_the_meaning_of_flags(stamp):
    scene = allsky.read_scene(real_granule(stamp), allow_missing=["modis_21"])
    file = SD(str(real_granule(stamp)))
    assert scene.shape == (14, *file.select("EV_1KM_Emissive")[0].shape)
    assert scene.sel(channel="modis_21").isnull().all()
    for name in set(MODIS) - {"modis_21"}:
        counts, uncertainty, calibrate = by_the_paper(file, band := int(name[6:]))
        expected = np.where((counts <= 32767) & (uncertainty < 15), calibrate(counts), np.nan)
        saturated = (counts == 65533) | ((counts == 65528) & (band == 2))
        expected[saturated] = calibrate(32767)
        np.testing.assert_allclose(scene.sel(channel=name), expected, atol=0.002, err_msg=name)
    if stamp in ("0130", "0135", "0140"):
        assert scene.sel(channel="modis_2").notnull().all()
        assert 0.39 < scene.sel(channel="modis_6").isnull().mean() < 0.45


@pytest.mark.parametrize("stamp", ["0105", "0140"])
def test_a_real_subset_is_placed_at_its_own_samples_and_has_no_jumps(stamp):
    scene = allsky.read_scene(real_granule(stamp), allow_missing="modis_21")
    file = SD(str(real_granule(stamp)))
    fine, coarse = (file.select(f"Subset Starting Frame Indices {km}km")[:] for km in (1, 5))
    rows, columns = np.arange(2, len(fine), 5), 5 * (coarse + 1) + 2 - fine[2::5]
    lon, lat = scene.lon.values, scene.lat.values
    samples = file.select("Longitude")[:, 1], file.select("Latitude")[:, 1]
    assert distance_km((lon[rows, columns], lat[rows, columns]), samples).max() < 0.01
    across = distance_km((lon[:, 1:], lat[:, 1:]), (lon[:, :-1], lat[:, :-1]))
    assert 0.95 < across.min() < across.max() < 1.2
    assert distance_km((lon[1:], lat[1:]), (lon[:-1], lat[:-1])).max() < 2


def test_a_missing_band_is_named_with_the_way_out():
    with pytest.raises(UserError, match=r"0130.*lacks modis_21.*--allow-missing modis_21"):
        allsky.read_scene(real_granule("0130"))


@pytest.mark.parametrize("with_mod03", [False, True])
@pytest.mark.parametrize("centre", [(10, 45, 192), (180, -20, 192), (40, 82, 270)])
def test_a_full_width_granule_agrees_with_satpy(tmp_path, centre, with_mod03):
    where = real_swath(TIME, *centre, scans=4)
    counts = np.random.default_rng(0).integers(4000, 20_000, where.lat.shape)
    write_granule(tmp_path, TIME, where, with_counts(counts))
    if with_mod03:
        write_granule(tmp_path, TIME, where, product="MOD03")
    ours = allsky.read_scene(tmp_path)
    theirs = satpy.Scene(filenames=[str(file) for file in tmp_path.iterdir()], reader="modis_l1b")
    theirs.load([name[6:] for name in MODIS], resolution=1000)
    np.testing.assert_allclose(ours, [theirs[name[6:]] for name in MODIS], atol=1e-3)
    placed = ours.lon.values, ours.lat.values
    assert distance_km(placed, map(np.asarray, theirs["1"].area.get_lonlats())).max() < 0.005
    error_km = distance_km(placed, where[:2])
    assert np.median(error_km) < 0.05
    assert error_km.max() < (0.005 if with_mod03 else 1)


def test_an_uncompressed_granule_reads_alike(tmp_path, monkeypatch):
    where = swath(TIME, 10, 45, scans=2)
    compressed = write_granule(tmp_path / "compressed", TIME, where)
    monkeypatch.setattr(SDS, "setcompress", lambda *_: None)
    plain = write_granule(tmp_path / "plain", TIME, where)
    assert plain.stat().st_size > compressed.stat().st_size
    assert allsky.read_scene(plain).identical(allsky.read_scene(compressed))


def test_each_flag_is_read_by_its_meaning(tmp_path):
    variables = weather(where := swath(TIME, 10, 45, scans=1))
    flags = [32767, 0, 65533, 65529, 65530, 65528, 65531, 65532, 65534, 65535, 65500]
    for counts, _ in variables.values():
        counts[:, 0, : len(flags)] = flags
    scene = allsky.read_scene(write_granule(tmp_path, TIME, where, variables))
    for name, row in zip(MODIS, scene.values[:, 0, : len(flags)], strict=True):
        top, bottom = row[:2]
        assert np.isfinite(bottom)  # below the offset, where a thermal radiance is negative
        unaggregated = top if name == "modis_2" else np.nan
        np.testing.assert_array_equal(row[2:], [top, top, np.nan, unaggregated, *[np.nan] * 5])


def test_versions_and_subsets_of_one_granule_count_once(tmp_path):
    kept = ["MOD021KM.A2020153.1030.061.2020160000000.hdf", "myd021km.a2020153.1030.061.1.HDF"]
    geolocation = "MOD03.A2020153.1030.061.2020154000000.hdf"
    others = [
        "MOD021KM.A2020153.1030.061.2020154000000.hdf",
        "MOD021KM.A2020153.1030.006.2021001000000.hdf",
        "MOD021KM.A2020153.1030.061.NRT.hdf",
        "MAC021S0.A2020153.1030.002.2020154000000.hdf",
        "MOD021KM.A2020153.1030.061.2020160000000.hdf.xml",
    ]
    for name in (*kept, geolocation, *others):
        (tmp_path / name).touch()
    aqua, terra = find_granules(tmp_path)
    assert [terra.file.name, aqua.file.name] == kept
    assert (terra.geolocation_file.name, aqua.geolocation_file) == (geolocation, None)


@pytest.mark.parametrize("kept_share", [0, 0.01, 0.5, 0.95])
def test_a_truncated_granule_is_named(tmp_path, kept_share):
    file = shutil.copyfile(real_granule("0130"), tmp_path / real_granule("0130").name)
    file.write_bytes(file.read_bytes()[: int(kept_share * file.stat().st_size)])
    with pytest.raises(UserError, match=f"{file.name} cannot be read"):
        allsky.read_scene(file, allow_missing=["modis_21"])


def test_damage_anywhere_is_named_or_harmless(tmp_path):
    original, random = real_granule("0130").read_bytes(), np.random.default_rng(0)
    whole = allsky.read_scene(real_granule("0130"), allow_missing=["modis_21"])
    refused = 0
    for number, at in enumerate(random.integers(0, len(original) - 512, 30)):
        file = tmp_path / str(number) / real_granule("0130").name
        file.parent.mkdir()
        file.write_bytes(original[:at] + random.bytes(512) + original[at + 512 :])
        try:
            assert allsky.read_scene(file, allow_missing=["modis_21"]).equals(whole)
        except UserError as error:
            refused += file.name in str(error)
    assert refused > 20


def test_a_check_that_crashes_names_the_file_and_the_next_one_runs(tmp_path):
    (file := tmp_path / "granule.hdf").touch()
    with (
        pytest.raises(UserError, match=r"granule\.hdf.*crashes"),
        checking(lambda _: os._exit(1), file),
    ):
        pass
    with checking(lambda _: None, file):
        pass


def test_inspect_describes_and_draws_a_granule(cli, tmp_path):
    status, output, _ = cli("inspect", real_granule("0135"), "--plot", tmp_path / "granule.png")
    assert status == 0
    assert "aqua_20070101T0135" in output
    assert "modis_21" in output
    assert (tmp_path / "granule.png").stat().st_size > 20_000
