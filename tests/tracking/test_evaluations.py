from dataclasses import replace

import numpy as np
import pytest

from allsky.inference.evaluation import Curve
from allsky.pictures import Picture, Strip
from allsky.tracking.archive import Archive
from allsky.tracking.evaluations import (
    read_evaluations,
    read_picture,
    record_evaluation,
    trial_name,
)
from allsky.tracking.registry import find_version, register
from reports import evaluation, tracked


@pytest.mark.parametrize(
    "change",
    [
        {"data_fingerprint": "other"},
        {"split": "val"},
        {"protocol": "other"},
        {"samples": 99},
        {"left_out": 1},
        {"metric": "mae"},
    ],
)
def test_only_like_evaluations_share_a_trial(change):
    assert trial_name(evaluation(1)) == trial_name(evaluation(2, baseline=3))
    assert trial_name(evaluation(1)) != trial_name(evaluation(1, **change))


def test_scores_pooled_over_other_bands_are_another_trial():
    plain = evaluation(1)
    banded = [*plain.scores, replace(plain.scores[0], metric="rmse_abi_c14")]
    assert trial_name(plain) != trial_name(replace(plain, scores=banded))


def test_an_evaluation_is_kept_with_the_run_and_shown_on_the_version(tmp_path):
    run = tracked("evaluated", 1.0)
    (tmp_path / "card.json").write_text("{}")
    uri = register(run, "evaluated", tmp_path, "The card.", {})
    image = np.array([[0, 1], [np.nan, 1]], np.float32)
    picture = Picture("labels", [Strip("cloud", "", {"truth": image}, ("no", "yes"), top_km=20)])
    roc = Curve("task", "model", "roc", "false", "true", [0, 0.1, 1], [0, 0.9, 1])
    first, other = evaluation(2.5, curves=[roc], picture=picture), evaluation(4.5, split="val")
    for found in (evaluation(3.5), other, first):
        record_evaluation(uri, found)

    archive, trial = Archive(), trial_name(first)
    record = next(record for record in archive.runs() if record.id == run.id)
    assert read_evaluations(archive, record) == {
        trial: replace(first, picture=None),
        trial_name(other): other,
    }
    (strip,) = read_picture(archive, record, trial).strips
    np.testing.assert_array_equal(strip.images["truth"], image)
    assert (strip.classes, strip.top_km) == (("no", "yes"), 20)
    assert read_picture(archive, record, trial_name(other)) is None
    assert record.metrics[f"{trial}/task/rmse"] == 2.5

    version = find_version(uri)
    assert version.tags[f"{trial}/task/rmse"] == "2.5 (2.4 to 2.6)"
    assert version.description.startswith("The card.") and "3.5" not in version.description
    assert "rmse 4.5 (4.4 to 4.6)**. Baselines: persistence 5." in version.description
