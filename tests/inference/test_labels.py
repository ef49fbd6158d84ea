import json

import numpy as np
import pytest
import torch

import allsky
from allsky.api.evaluate import evaluate
from allsky.errors import UserError
from allsky.models.card import read_card
from finetuning import saved_parent, tuning_job
from labelled import labelled_store
from support import run_plain

LEARNING = {"train.steps": 20, "optimizer.rate": 0.02, "optimizer.base_width": None}


def trained(store, folder, changes=LEARNING, **options):
    job = tuning_job(store, folder, changes, **options)
    run_plain(job)
    return job.model_folder


def by_name(evaluation):
    return {(score.method, score.metric): score.value for score in evaluation.scores}


@pytest.fixture(scope="module")
def curtains(tmp_path_factory):
    return labelled_store(
        tmp_path_factory.mktemp("curtains") / "c.zarr", "curtain", counts=(16, 2, 9)
    )


@pytest.fixture(scope="module")
def cloud_model(curtains, tmp_path_factory):
    return trained(curtains, tmp_path_factory.mktemp("clouds"), preset="clouds-tiny")


@pytest.mark.parametrize(
    ("extent", "classes", "metric", "baseline", "bar"),
    [
        ("pixel", False, "r2", "per_pixel", 0.99),
        pytest.param("pixel", True, "accuracy", "per_pixel", 0.95, marks=pytest.mark.slow),
        pytest.param("chip", True, "accuracy", "band_means", 0.7, marks=pytest.mark.slow),
        pytest.param("chip", False, "r2", "band_means", 0.99, marks=pytest.mark.slow),
    ],
)
def test_the_task_follows_from_the_store(tmp_path, extent, classes, metric, baseline, bar):
    store = labelled_store(tmp_path / "labels.zarr", extent, classes, counts=(16, 2, 9))
    scores = by_name(evaluate(trained(store, tmp_path / "run"), store))
    assert scores["model", metric] > scores["climatology", metric] + 0.2
    assert scores[baseline, metric] > bar  # these labels are a function of each pixel


def test_cloud_scores_are_those_of_the_models_own_predictions(cloud_model, curtains):
    evaluation, model = evaluate(cloud_model, curtains), allsky.load(cloud_model)
    data = allsky.open_store(curtains)
    test = data.isel(chip=(data.split == "test").values)
    chips = torch.tensor(test.chips.sel(channel=list(model.card.channels)).values)
    track = torch.tensor(np.stack([test.track_y, test.track_x], axis=-1))
    told, truth = model.predict(chips, track).detach().numpy()[:, 1] > 0.5, test.labels.values
    expected = (told & (truth == 1)).sum() / ((told & (truth == 0)) | (truth == 1)).sum()

    first, scores = evaluation.scores[0], by_name(evaluation)
    assert (first.metric, first.value) == ("iou_cloud", pytest.approx(expected, abs=1e-3))
    assert first.low < first.value < first.high
    assert first.value > scores["climatology", "iou_cloud"] + 0.1
    roc = next(curve for curve in evaluation.curves if curve.name == "roc")
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(scores["model", "auc"], abs=1e-4)
    assert not model.predict(chips, track.flip(1)).allclose(model.predict(chips, track), atol=0.1)
    with pytest.raises(UserError, match="needs `track`"):
        model.predict(chips)


def test_the_fcn_is_scored_beside_and_all_is_drawn(cli, cloud_model, curtains, tmp_path):
    fcn = trained(curtains, tmp_path / "fcn", {"train.steps": 2}, preset="clouds-fcn-paper")
    plot = tmp_path / "clouds.png"
    status, out, _ = cli(
        "evaluate", cloud_model, curtains, "--beside", fcn, "--plot", plot, "--json"
    )
    result = json.loads(out)
    assert status == 0 and result["synthetic"] and plot.stat().st_size > 10_000
    beside = {s["metric"]: s["value"] for s in result["scores"] if s["method"] == "fcn"}
    alone = by_name(evaluate(fcn, curtains))
    assert beside == {metric: v for (method, metric), v in alone.items() if method == "model"}
    assert {curve["method"] for curve in result["curves"]} == {"model", "fcn", "climatology"}


def test_labels_of_another_kind_are_refused(cli, cloud_model, curtains, chip_store, tmp_path):
    other = labelled_store(tmp_path / "other.zarr", counts=(1, 1, 1))
    encoder = saved_parent(tmp_path / "encoder")
    for arguments, message in [
        ((cloud_model, other), "labels of the kind that it trained on"),
        ((cloud_model, chip_store), "has no labels"),
        ((cloud_model, curtains, "--beside", encoder), "tells no labels"),
        ((encoder, curtains, "--plot", tmp_path / "x.png"), "for models of labels"),
    ]:
        status, _, error = cli("evaluate", *arguments)
        assert status == 2 and message in error


def test_a_users_own_split_keeps_its_test_chips_for_the_model_that_trained_on_it(
    cli, chip_store, tmp_path
):
    chips, splits = allsky.open_store(chip_store), ("train", "train", "val", "test")
    places = zip(chips.lat.values, chips.lon.values, chips.time.values, splits, strict=False)
    rows = [f"{lat},{lon},{str(time)[:19]},{lat},{split}" for lat, lon, time, split in places]
    (points := tmp_path / "points.csv").write_text("\n".join(["lat,lon,time,value,split", *rows]))
    assert (
        cli("prepare", "labels", chip_store, points, "--unit=m", "--out", tmp_path / "own")[0] == 0
    )
    model = trained(tmp_path / "own", tmp_path / "run", {"train.steps": 1})
    evaluation = evaluate(model, tmp_path / "own")
    assert (evaluation.samples, evaluation.left_out) == (1, 0)
    assert any("split is your own" in note for note in evaluation.notes)

    card = read_card(model).model_copy(update={"data_fingerprint": "of another store"})
    (model / "card.json").write_text(card.model_dump_json())
    with pytest.raises(UserError, match="none is left"):
        evaluate(model, tmp_path / "own")
