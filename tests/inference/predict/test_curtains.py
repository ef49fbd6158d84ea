from datetime import datetime

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod

import allsky
from allsky.demo.abi import write_scan
from allsky.inference.predict.curtains import PROFILE_KM, profiles_along
from allsky.inference.predict.product import Quality
from allsky.prepare.track import pixels_of
from allsky.store.record import Labels
from predictions import flagged, predicted, refused, saved_model

LABELS, CHANNELS = Labels.cloud_curtains("2B-CLDCLASS"), ["abi_c14", "abi_c15"]


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    write_scan(folder, datetime(2020, 6, 1, 20), size_px=300, corner_px=(5000, 5400))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model") / "clouds", CHANNELS, LABELS)


def line_through(scan, *pixels):
    scene = allsky.read_scene(scan)
    return [(scene.lon[pixel].item(), scene.lat[pixel].item()) for pixel in pixels]


@given(st.floats(-180, 180), st.floats(-89, 89), st.floats(0, 360), st.floats(3, 3000))
def test_profiles_are_evenly_spaced_anywhere(lon, lat, heading, km):
    earth = Geod(ellps="WGS84")
    lons, lats = profiles_along([(lon, lat), earth.fwd(lon, lat, heading, 1000 * km)[:2]])
    np.testing.assert_allclose(earth.line_lengths(lons, lats), 1000 * PROFILE_KM, rtol=1e-6)
    assert len(lons) == pytest.approx(km / PROFILE_KM, abs=1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_curtain_is_the_model_s_on_the_chip_around_it(model, scan, tmp_path, order):
    line = line_through(scan, (80, 130), (230, 165))[::order]
    output = predicted(model, scan, tmp_path / "out.nc", line=line, plot=tmp_path / "out.png")
    scene = allsky.read_scene(scan).sel(channel=CHANNELS)
    places = (scene.lon, scene.lat, output.lon[:91], output.lat[:91])
    track = np.transpose(pixels_of(*(each.values for each in places)))[::order]
    top, left = corner = track[45].round().astype(int) - 64
    chip = torch.tensor(scene.values[None, :, top : top + 128, left : left + 128])
    alone = allsky.load(model).predict(chip, torch.tensor(track - corner)[None]).detach().numpy()
    found = output.cloud_probability.sel({"class": 1}).values[0, :, :40]
    np.testing.assert_allclose(found, alone[0, 1, ::order][:40].T, atol=1e-4)
    assert output.cloud.dims == ("time", "height", "distance")
    assert output.height[0] == 0.25 and not output.quality.any()


def test_profiles_outside_the_scene_are_missing(model, scan, tmp_path):
    ((lon, lat),) = line_through(scan, (20, 150))
    output = predicted(model, scan, tmp_path / "out.nc", line=f"{lon},{lat} {lon},{lat + 1}")
    inside = output.cloud.notnull().values[0, 0]
    assert inside[:18].all() and not inside[21:].any()
    assert (flagged(output, Quality.MISSING) == ~inside).all()
    assert flagged(output, Quality.PADDED)[..., :18].all()


def test_a_decoder_blind_to_the_track_is_flagged_across_it(scan, tmp_path):
    model = saved_model(tmp_path / "model", CHANNELS, LABELS, decoder="paper")
    for name, end, askew in (("along", (200, 123), False), ("across", (100, 210), True)):
        line = line_through(scan, (100, 100), end)
        output = predicted(model, scan, tmp_path / f"{name}.nc", line=line)
        assert (flagged(output, Quality.LINE_UNLIKE_TRAINING) == askew).all()


@pytest.mark.parametrize(
    "line, words",
    [
        (None, "--line"),
        ("10,10 11,11", "never meets"),
        ("40,-122 36,-121", "longitude first"),
        ("1,2,3", "two or more points"),
        ("nan,2 3,4", "two or more points"),
        ("1,2 1,2", "0.0 km long"),
    ],
)
def test_a_bad_line_exits_2(model, scan, tmp_path, cli, line, words):
    assert words in refused(cli, tmp_path, model, scan, *(["--line", line] if line else []))
