"""Fitting the labels' scaling and the baselines, to the very chips that a model trains on."""

import warnings

import numpy as np

from allsky.errors import UserError
from allsky.models.card import LabelFit, ModelCard
from allsky.store.feeds import ChipFeed
from allsky.store.packing import unpack

_FITTED_CHIPS = 512
_FITTED_PIXELS = 32768
_ABSENT_CLASS_LOGIT = -1e4


def fit_labels(card: ModelCard, feed: ChipFeed) -> LabelFit:
    labels = card.labels
    assert labels
    heights, classes = len(labels.heights_km) or 1, len(labels.classes)
    sums, counts = np.zeros((heights, classes or 2)), np.zeros((heights, 1))
    each = _FITTED_PIXELS // min(feed.training_samples, _FITTED_CHIPS)
    random, pairs = np.random.default_rng(0), []
    for batch in feed.spread_over_training(_FITTED_CHIPS):
        for height, values in enumerate(batch["labels"].reshape(-1, heights).T):
            known = values[np.isfinite(values)].astype(np.float64)
            counts[height] += len(known)
            sums[height] += (
                np.bincount(known.astype(int), minlength=classes)
                if classes
                else (known.sum(), known @ known)
            )
        if labels.extent != "curtain":
            for chip, truth in zip(batch["chips"], batch["labels"], strict=True):
                pairs.append(_labelled_pixels(card, chip, truth, each, random))
    if not counts.any():
        raise UserError(f"No training chip has a label of {labels.name}. Prepare more labels.")
    overall = sums.sum(0) / counts.sum()
    means = np.where(counts > 0, sums / counts.clip(min=1), overall)
    linear = _regression(pairs, classes) if pairs else ()
    if classes:
        return LabelFit(climatology=means.tolist(), linear=linear)
    spread = max(0, overall[1] - overall[0] ** 2) ** 0.5
    return LabelFit(
        offset=overall[0], scale=spread or 1, climatology=means[:, :1].tolist(), linear=linear
    )


def _labelled_pixels(
    card: ModelCard, chip: np.ndarray, truth: np.ndarray, most: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """(pixel, band) as the network sees them, and their labels. A chip's label gets the means."""
    stored, known = chip.reshape(len(chip), -1).T, np.flatnonzero(np.isfinite(truth))
    picked = random.choice(known, min(most, len(known)), replace=False)
    values = unpack(stored[picked] if truth.ndim else stored)
    scaled = np.nan_to_num((values - card.scaling.offset) / card.scaling.scale)
    return scaled if truth.ndim else scaled.mean(0, keepdims=True)[picked], truth.ravel()[picked]


def _regression(pairs: list[tuple[np.ndarray, np.ndarray]], classes: int) -> list[list[float]]:
    from sklearn.linear_model import LogisticRegression, Ridge

    bands, truth = map(np.concatenate, zip(*pairs, strict=True))
    if not classes:
        ridge = Ridge(alpha=1e-2).fit(bands, truth)
        return [[*ridge.coef_, ridge.intercept_]]
    rows, present = np.zeros((classes, bands.shape[1] + 1)), np.unique(truth).astype(int)
    rows[:, -1] = _ABSENT_CLASS_LOGIT
    rows[present] = 0
    if len(present) > 1:
        with warnings.catch_warnings(action="ignore"):  # a baseline need not converge fully
            logistic = LogisticRegression(max_iter=200).fit(bands, truth)
        # Of two classes, only the second has a row.
        rows[present[-len(logistic.coef_) :]] = np.c_[logistic.coef_, logistic.intercept_]
    return rows.tolist()
