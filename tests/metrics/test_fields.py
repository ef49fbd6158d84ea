import numpy as np
import pytest
import torch
import xarray as xr
from pysteps.verification import det_cat_fct, spatialscores

from allsky.channels import Thresholds, thresholds
from allsky.metrics.fields import FSS_WINDOW_PX, PerImage, Pooled
from support import real_data


def scores(protocol, prediction, truth, batch_size=1000):
    pairs = zip(
        *(torch.tensor(x).float().split(batch_size) for x in (prediction, truth)), strict=True
    )
    sums = [protocol.sums(p, t, (p + t).isfinite()).double().sum(0) for p, t in pairs]
    return protocol.scores(sum(sums).numpy())


@pytest.mark.parametrize("batch_size", [1, 4])
def test_scores_equal_pysteps_on_real_radar(batch_size):
    frames = xr.open_dataset(real_data("radar/test/mch_20160711.nc")).reflectivity.values[::4]
    frames[:, np.isnan(frames).any(axis=0)] = np.nan
    prediction, truth = frames[:-1], frames[1:]
    found = scores(Pooled(thresholds("reflectivity", "dBZ")), prediction, truth, batch_size)
    valid = np.isfinite(truth)
    for level in (20, 35, 40):
        # pysteps counts values above the level here, and values from the level on in its FSS.
        expected = det_cat_fct(prediction[valid], truth[valid], level - 0.01)
        names = {
            "csi": "CSI",
            "pod": "POD",
            "far": "FAR",
            "pofd": "FA",
            "bias": "BIAS",
            "ets": "GSS",
        }
        for ours, theirs in names.items():
            assert found[f"{ours}_{level}"] == pytest.approx(expected[theirs], abs=1e-9)
        fss = spatialscores.fss_init(level, FSS_WINDOW_PX)
        for pair in zip(prediction, truth, strict=True):
            spatialscores.fss_accum(fss, *pair)
        assert found[f"fss_{level}"] == pytest.approx(spatialscores.fss_compute(fss), abs=1e-6)
    assert found["rmse"] == pytest.approx(np.sqrt(np.nanmean((prediction - truth) ** 2)))
    assert found["mae"] == pytest.approx(np.nanmean(np.abs(prediction - truth)))


def test_an_infrared_event_is_colder_than_its_level():
    truth, prediction = np.array([[[-60, -40, 10, 10]]]), np.array([[[-45, 0, 10, np.nan]]])
    found = scores(Pooled(Thresholds((-40,), colder=True)), prediction, truth)
    assert (found["csi_-40"], found["base_rate_-40"]) == (0.5, pytest.approx(2 / 3))
    assert thresholds("ir069", "degC").colder
    assert thresholds("ir069", "K") == Thresholds((), colder=True)


def test_the_papers_protocol_averages_images_and_counts_an_empty_one_as_zero():
    truth, prediction = np.array([[[80, 80]], [[0, 0]]]), np.array([[[80, 80]], [[6, 6]]])
    found = scores(PerImage((74,), deviation=3), prediction, truth)
    assert (found["csi_74"], found["rmse"]) == (0.5, 1)
