import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from allsky.metrics import curtains, labels

HEIGHTS_KM = np.arange(40) / 2 + 0.25


def pooled(statistics, truth, told, **options):
    return statistics(truth, told, **options).sum(0)[None]


def values_of(scores):
    return {name: values[0] for name, values in scores.items()}


def drawn(seed, classes, shape):
    random = np.random.default_rng(seed)
    truth = random.integers(classes, size=shape).astype(np.float32)
    logits = random.normal(size=(*shape, classes)) + (truth[..., None] == np.arange(classes))
    truth[random.random(shape) < 0.2] = np.nan
    return truth, np.moveaxis(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), -1, 1)


@given(st.integers(0, 999), st.integers(2, 4), st.sampled_from([(120,), (3, 8, 9)]))
def test_class_scores_are_scikit_learns(seed, classes, shape):
    truth, told = drawn(seed, classes, shape)
    known, names = np.isfinite(truth), "abcd"[:classes]
    true, chosen = truth[known], told.argmax(1)[known]
    found = values_of(labels.class_scores(pooled(labels.class_sums, truth, told), names))
    ious = reference.jaccard_score(true, chosen, average=None)
    expected = {f"iou_{name}": iou for name, iou in zip(names, ious, strict=True)}
    expected |= {"mean_iou": ious.mean(), "accuracy": (true == chosen).mean()}
    if classes == 2:
        expected["false_negative_rate"] = 1 - chosen[true == 1].mean()
        expected["false_positive_rate"] = chosen[true == 0].mean()
        auc = labels.rank_scores(pooled(labels.rank_sums, truth, told))["auc"][0]
        assert auc == pytest.approx(reference.roc_auc_score(true, told[:, 1][known]), abs=3e-3)
    assert found == pytest.approx(expected)


def test_value_scores_are_scikit_learns():
    random = np.random.default_rng(0)
    truth = random.normal(280, 9, (4, 6, 6)).astype(np.float32)
    told = truth[:, None] + random.normal(1, 2, (4, 1, 6, 6))
    truth[:, 0] = np.nan
    pair = truth[:, 1:].ravel(), told[:, 0, 1:].ravel()
    assert values_of(labels.value_scores(pooled(labels.value_sums, truth, told))) == pytest.approx(
        {
            "rmse": reference.root_mean_squared_error(*pair),
            "mae": reference.mean_absolute_error(*pair),
            "bias": np.mean(pair[1] - pair[0]),
            "r2": reference.r2_score(*pair),
        }
    )


def curtain(*profiles):
    """Each profile is a list of layers, from their first bin to before their last."""
    cloud = np.zeros((1, len(profiles), 40), np.float32)
    for place, layers in enumerate(profiles):
        for base, top in layers:
            cloud[0, place, base:top] = 1
    return cloud


def test_curtain_scores_of_a_case_worked_by_hand():
    truth = curtain([(2, 6)], [(2, 4), (20, 24)], [(10, 12)], [])
    found = curtain([(0, 8)], [(20, 22)], [], [(30, 31)])
    truth[0, 0, 0] = np.nan  # under the ground, where cloud that is told does not count
    told = np.stack([1 - found, found], axis=1)

    kinds = curtains.kind_scores(pooled(curtains.kind_sums, truth, told, heights_km=HEIGHTS_KM))
    assert values_of(kinds) == {"iou_low_cloud": 4 / 7, "iou_multi_layer": 2 / 6}
    assert values_of(curtains.extent_scores(pooled(curtains.extent_sums, truth, told), 0.5)) == {
        "top_mae_km": 1.0,
        "top_bias_km": 0.0,
        "base_mae_km": 4.75,
        "base_bias_km": 4.25,
        "thickness_mae_km": 1.75,
        "thickness_bias_km": -0.25,
    }
    with np.errstate(invalid="ignore"):
        by_height = curtains.height_scores(pooled(curtains.height_sums, truth, told), HEIGHTS_KM)
    expected = [2 / 5, 2 / 4, 0, np.nan, np.nan, 2 / 4, 0]
    assert list(values_of(by_height).values()) == pytest.approx(expected, nan_ok=True)
