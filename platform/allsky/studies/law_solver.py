"""The law's formula, and thousands of fits of it at once.

A row of `theta` is (E, log A, alpha, log B, beta), and log R where repetition is fitted. It is in
the units of `Points`, in which sizes and data are near 1: the solver is then well conditioned.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

E, LOG_A, ALPHA, LOG_B, BETA, LOG_R = range(6)
LOWEST = np.array([0, -25, 0.01, -25, 0.01, np.log(0.1)])
HIGHEST = np.array([np.inf, 5, 3, 5, 3, np.log(1e4)])

_MAX_ITERATIONS = 150
_CELLS_AT_ONCE = 1 << 15  # stays in the processor's cache


@dataclass(frozen=True)
class Points:
    """Logs of size and of samples seen, each over a typical value, and the passes over the data."""

    log_size: np.ndarray
    log_samples: np.ndarray
    epochs: np.ndarray


def log_loss(theta: np.ndarray, points: Points) -> np.ndarray:
    """(fits, unknowns) to (fits, points)."""
    by_size, by_data, _ = terms(theta, points)
    return np.log(theta[:, [E]] + by_size + by_data)


def terms(theta: np.ndarray, points: Points) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A/N^alpha, B/D^beta and log D. Repeated samples count as in Muennighoff et al. (2023)."""
    log_data = points.log_samples
    if theta.shape[1] > LOG_R:
        log_data = log_data + np.log(_worth(theta, points)[0] / points.epochs)
    by_size = np.exp(theta[:, [LOG_A]] - theta[:, [ALPHA]] * points.log_size)
    return by_size, np.exp(theta[:, [LOG_B]] - theta[:, [BETA]] * log_data), log_data


def _worth(theta: np.ndarray, points: Points) -> tuple[np.ndarray, np.ndarray]:
    """What all passes are worth in fresh ones, and its derivative by log R."""
    limit, repeats = np.exp(theta[:, [LOG_R]]), points.epochs - 1
    gained = -limit * np.expm1(-repeats / limit)
    return 1 + gained, gained - repeats * np.exp(-repeats / limit)


def jacobian(theta: np.ndarray, points: Points) -> np.ndarray:
    """Derivatives of `log_loss`, as (fits, unknowns, points)."""
    by_size, by_data, log_data = terms(theta, points)
    inverse = 1 / (theta[:, [E]] + by_size + by_data)
    by_size, by_data = by_size * inverse, by_data * inverse
    rows = [inverse, by_size, -by_size * points.log_size, by_data, -by_data * log_data]
    if theta.shape[1] > LOG_R:
        worth, slope = _worth(theta, points)
        rows.append(-by_data * theta[:, [BETA]] * slope / worth)
    return np.stack(rows, axis=1)


def best_fit(points: Points, observed: np.ndarray, delta: float, *, repetition: bool) -> np.ndarray:
    """The best of a grid of starts. `observed` is log loss, with a median of zero."""
    exponents, floors = (0.1, 0.35, 1.0), np.exp(observed.min()) * np.array([0.1, 0.9])
    starts = np.array(
        [
            [floor, np.log((1 - floor) / 2), alpha, np.log((1 - floor) / 2), beta, np.log(10)]
            for floor, alpha, beta in product(floors, exponents, exponents)
        ]
    )[:, : LOG_R + repetition]
    weights = np.ones((len(starts), len(observed)))
    fits = refit(starts, points, observed * weights, weights, delta)
    return fits[_huber(log_loss(fits, points) - observed, weights, delta).argmin()]


def refit(
    starts: np.ndarray, points: Points, observed: np.ndarray, weights: np.ndarray, delta: float
) -> np.ndarray:
    """Minimise a weighted Huber loss for each row of `starts`, `observed` and `weights`."""
    step = max(1, _CELLS_AT_ONCE // observed.shape[1])
    parts = [slice(first, first + step) for first in range(0, len(starts), step)]
    return np.concatenate(
        [_descend(starts[p].copy(), points, observed[p], weights[p], delta) for p in parts]
    )


def _huber(residuals: np.ndarray, weights: np.ndarray, delta: float) -> np.ndarray:
    clipped = residuals.clip(-delta, delta)
    return (weights * clipped * (residuals - clipped / 2)).sum(axis=1)


def _descend(
    theta: np.ndarray, points: Points, observed: np.ndarray, weights: np.ndarray, delta: float
) -> np.ndarray:
    """Levenberg–Marquardt within bounds. Fits drop out as they converge."""
    unknowns = theta.shape[1]
    lowest, highest, identity = LOWEST[:unknowns], HIGHEST[:unknowns], np.eye(unknowns)
    residuals = log_loss(theta, points) - observed
    cost = _huber(residuals, weights, delta)
    damping = np.full(len(theta), 1e-4)
    live = np.arange(len(theta))
    for _ in range(_MAX_ITERATIONS):
        now, errors, counts = theta[live], residuals[live], weights[live]
        slopes = jacobian(now, points)
        gradient = (slopes @ (counts * errors.clip(-delta, delta))[..., None])[..., 0]
        # Beyond delta the loss has no curvature. Lending it some, as reweighted least squares
        # does, is safe but slow, so the loan shrinks with the damping.
        loan = np.minimum(1, 20 * np.cbrt(damping[live]))[:, None]
        excess = np.maximum(np.abs(errors) / delta, 1)
        curvature = counts * np.where(excess > 1, loan / excess, 1)
        hessian = (slopes * curvature[:, None]) @ slopes.transpose(0, 2, 1)
        free = ~((now <= lowest) & (gradient > 0) | (now >= highest) & (gradient < 0))
        diagonal = np.einsum("fii->fi", hessian)
        ridge = damping[live, None] * (diagonal + 1e-4 * diagonal.max(axis=1, keepdims=True))
        hessian = hessian * free[:, None] * free[..., None] + ridge[:, None] * identity
        step = np.linalg.solve(hessian, -(gradient * free)[..., None])[..., 0]

        trial = (now + step).clip(lowest, highest)
        trial_errors = log_loss(trial, points) - observed[live]
        gain = cost[live] - _huber(trial_errors, counts, delta)
        better = gain > 0
        moved = live[better]
        theta[moved], residuals[moved] = trial[better], trial_errors[better]
        cost[moved] -= gain[better]
        promised = -(gradient * step).sum(axis=1)
        settled = (promised <= 1e-7 * cost[live] + 1e-20) | (damping[live] > 1e4)
        damping[live] = np.maximum(damping[live] * np.where(better, 0.25, 6), 1e-11)
        if not len(live := live[~settled]):
            break
    return theta
