"""Fitting the law, and fitting it again to what the same study might have given.

Rows of one run are not independent, nor are runs of one seed. Where there are many such units,
whole ones are resampled. Resampling a few gives intervals that are too narrow, so new seeds, runs
and rows are then simulated, with variances that are themselves drawn from what the data allows.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from allsky.studies.law_solver import Points, best_fit, jacobian, log_loss, refit

MIN_UNITS_TO_RESAMPLE = 80
HUBER_DELTA = 1e-3
"""On log loss, as in Hoffmann et al. (2022)."""

_CANDIDATES = 4000


@dataclass(frozen=True)
class Bootstrap:
    """The best fit, its refits, and for each refit how far one new run might lie from it."""

    best: np.ndarray
    refits: np.ndarray
    scatter: np.ndarray
    residuals: np.ndarray
    resampled: bool


def group_rows(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Each row's run and seed, numbered from 0. Seeds that no two runs share are all 0."""
    labels = {name: rows[name] for name in ("run", "seed") if name in rows}
    alone = np.arange(len(rows))
    if not labels:
        return alone, np.zeros_like(alone)
    named = next(iter(labels.values()))
    keys = pd.DataFrame(labels).assign(size=rows["parameters"], alone=alone * named.isna())
    run = keys.groupby(list(keys), dropna=False).ngroup().to_numpy()
    # A `run` that spans sizes is a repeat of the whole study, as a seed is.
    seed = pd.factorize(labels.get("seed", named), sort=True, use_na_sentinel=False)[0]
    return run, seed if seed.max() < run.max() else np.zeros_like(seed)


def bootstrap(
    points: Points,
    observed: np.ndarray,
    groups: tuple[np.ndarray, np.ndarray],
    draws: int,
    *,
    repetition: bool,
) -> Bootstrap:
    """`observed` is log loss, with a median of zero. The same points give the same answer."""
    random = np.random.default_rng(0)
    run, seed = groups
    unit = seed if seed.any() else run
    resampled = bool(unit.max() + 1 >= MIN_UNITS_TO_RESAMPLE)
    delta = HUBER_DELTA
    best = best_fit(points, observed, delta, repetition=repetition)
    residuals = observed - log_loss(best[None], points)[0]
    if resampled:
        units = unit.max() + 1
        weights = random.multinomial(units, np.full(units, 1 / units), draws)[:, unit]
        targets = np.broadcast_to(observed, weights.shape)
        scatter = random.choice(residuals, draws)
    else:
        # So small a delta makes a median of the fit, which wastes few points and cannot choose
        # between two seeds. Such a fit passes through one point for each unknown.
        missed = np.sort(np.abs(residuals))[min(len(best), len(residuals) - 1) :]
        delta = max(delta, 4 * float(np.median(missed)))
        best = best_fit(points, observed, delta, repetition=repetition)
        residuals = observed - log_loss(best[None], points)[0]
        # A wild point pulls little on the fit, so it should not swamp the variances either.
        tamed = residuals.clip(-2 * delta, 2 * delta)
        noise, spread = _simulate(points, best, tamed, groups, draws, random)
        targets, weights = observed + noise.clip(-3, 3), np.ones_like(noise)
        scatter = (spread * random.standard_normal(draws)).clip(-3, 3)
    refits = refit(np.tile(best, (draws, 1)), points, targets, weights, delta)
    return Bootstrap(best, refits, scatter, residuals, resampled)


def _simulate(
    points: Points,
    best: np.ndarray,
    residuals: np.ndarray,
    groups: tuple[np.ndarray, np.ndarray],
    draws: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Noise for (draws, rows), and each draw's standard deviation.

    It is a shift for each seed, a shift and a tilt along log D for each run, and a shift for each
    row. Candidates for their variances, relative to the last, are weighed by the restricted
    likelihood of the law, linearised at its best fit.
    """
    run, seed = groups
    rows, counts = len(run), np.bincount(run)
    along = points.log_samples - (np.bincount(run, points.log_samples) / counts)[run]
    along /= max(along.std(), 1e-3)

    shift, tilt, by_seed = np.abs(random.standard_cauchy((3, _CANDIDATES))).clip(1e-3, 100) ** 2
    shift *= 4 * (counts.max() > 1)
    tilt *= 0.25 * (counts.max() > 1)
    by_seed *= 0.1 * (1 + shift) * seed.any()

    basis, strength, _ = np.linalg.svd(jacobian(best[None], points)[0].T, full_matrices=False)
    basis = basis[:, strength > 1e-9 * strength[0]]
    seeds = np.eye(seed.max() + 1)[seed]
    columns = np.column_stack([basis, seeds, residuals])
    gram = np.tile(columns.T @ columns, (_CANDIDATES, 1, 1))
    log_volume = np.zeros(_CANDIDATES)
    # A run's shift and tilt are orthogonal, and so are runs: each is a rank-one update.
    for variance, shape in ((shift, np.ones(rows)), (tilt, along)):
        sums = pd.DataFrame(columns * shape[:, None]).groupby(run).sum().to_numpy()
        growth = 1 + np.outer(variance, np.bincount(run, shape**2))
        gram -= np.tensordot(variance[:, None] / growth, sums[:, None] * sums[..., None], 1)
        log_volume += np.log(growth).sum(axis=1)
    scale = np.ones(gram.shape[:2])
    scale[:, basis.shape[1] : -1] = np.sqrt(by_seed)[:, None]
    gram *= scale[:, None] * scale[..., None]
    gram += np.diag([0] * basis.shape[1] + [1] * seeds.shape[1] + [1e-18])
    log_volume += (fixed := np.linalg.slogdet(gram[:, :-1, :-1])[1])
    log_squares = np.linalg.slogdet(gram)[1] - fixed

    freedom = max(rows - basis.shape[1], 1)
    log_weight = -(log_volume + freedom * log_squares) / 2
    weight = np.exp(log_weight - log_weight.max())
    chosen = random.choice(_CANDIDATES, draws, p=weight / weight.sum())
    row_variance = np.exp(log_squares[chosen]) / random.chisquare(freedom, draws)

    noise = random.standard_normal((draws, rows))
    for variance, member, shape in ((shift, run, 1), (tilt, run, along), (by_seed, seed, 1)):
        effects = random.standard_normal((draws, member.max() + 1))
        noise += np.sqrt(variance[chosen, None]) * effects[:, member] * shape
    total = row_variance * (1 + shift + tilt + by_seed)[chosen]
    return np.sqrt(row_variance[:, None]) * noise, np.sqrt(total)
