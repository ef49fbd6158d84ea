"""Scores of classes and of values, as sums for each sample and formulas on their totals.

`truth` is (sample, …), with NaN where unlabelled. `told` is (sample, class, …): probabilities, or
values on an axis of one. Formulas take totals with the resample first.
"""

from collections.abc import Sequence

import numpy as np

# The AUC counts probabilities within one step of the logit as ties.
_LOGIT_EDGES = np.linspace(-16, 16, 1023)
_PROBABILITY_EDGES = 1 / (1 + np.exp(-_LOGIT_EDGES))


def _counted(values: np.ndarray, where: np.ndarray, size: int) -> np.ndarray:
    """(sample, size): how often each whole number occurs."""
    pairs = zip(values.reshape(len(values), -1), where.reshape(len(values), -1), strict=True)
    return np.stack([np.bincount(row[kept].astype(int), minlength=size) for row, kept in pairs])


def class_sums(truth: np.ndarray, told: np.ndarray) -> np.ndarray:
    """(sample, 3, class): how often each class is rightly told, is true, and is told."""
    chosen, known, classes = told.argmax(1), np.isfinite(truth), told.shape[1]
    parts = ((truth, truth == chosen), (truth, known), (chosen, known))
    return np.stack([_counted(values, where, classes) for values, where in parts], axis=1)


def iou(totals: np.ndarray) -> np.ndarray:
    """From (resample, 3, …) counts of what is rightly told, true and told."""
    return totals[:, 0] / (totals[:, 1] + totals[:, 2] - totals[:, 0])


def class_scores(totals: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
    """Of two classes, the second is the event. The mean IoU is over those that are true or told."""
    hits, true, ious = totals[:, 0], totals[:, 1], iou(totals)
    scores = {
        "mean_iou": np.nansum(ious, axis=1) / np.isfinite(ious).sum(axis=1),
        "accuracy": hits.sum(1) / true.sum(1),
    } | {f"iou_{name}": ious[:, place] for place, name in enumerate(classes)}
    if len(classes) > 2:
        return scores
    false_positive, false_negative = (1 - hits / true).T
    errors = {"false_negative_rate": false_negative, "false_positive_rate": false_positive}
    return {f"iou_{classes[1]}": ious[:, 1]} | scores | errors


def rank_sums(truth: np.ndarray, told: np.ndarray) -> np.ndarray:
    """(sample, 2, step): for each of two true classes, a histogram of the event's probability."""
    steps, size = np.searchsorted(_PROBABILITY_EDGES, told[:, 1]), len(_PROBABILITY_EDGES) + 1
    return np.stack([_counted(steps, truth == place, size) for place in (0, 1)], axis=1)


def roc(totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false and the true positive rate, (resample, threshold), from 0 to 1."""
    above = np.pad(totals[..., ::-1].cumsum(-1), ((0, 0), (0, 0), (1, 0)))
    rates = above / above[..., -1:]
    return rates[:, 0], rates[:, 1]


def rank_scores(totals: np.ndarray) -> dict[str, np.ndarray]:
    false_rate, true_rate = roc(totals)
    return {"auc": np.trapezoid(true_rate, false_rate)}


def value_sums(truth: np.ndarray, told: np.ndarray) -> np.ndarray:
    """(sample, 6): the count, the error, its size and its square, the truth and its square."""
    true = truth.reshape(len(truth), -1).astype(np.float64)
    error = told.reshape(len(truth), -1) - true
    parts = (np.isfinite(true), error, abs(error), error**2, true, true**2)
    return np.stack([np.nansum(part, axis=1) for part in parts], axis=1)


def value_scores(totals: np.ndarray) -> dict[str, np.ndarray]:
    bias, size, square, mean, mean_square = (totals[:, 1:] / totals[:, :1]).T
    return {
        "rmse": square**0.5,
        "mae": size,
        "bias": bias,
        "r2": 1 - square / (mean_square - mean**2),
    }
