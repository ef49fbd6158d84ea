"""Scores from sums, with intervals that resample whole groups of related samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from allsky.schedule import mix

_MAX_GROUPS = 2000
_RESAMPLES = 1000


@dataclass(frozen=True)
class Score:
    """A value and its 95% interval, which is None where there was only one group to resample."""

    task: str
    method: str
    metric: str
    value: float
    low: float | None
    high: float | None


class GroupSums:
    """Statistics added up by group. Past `_MAX_GROUPS`, groups are pooled, to bound the memory."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] = {}
        self._pooled = False

    def __len__(self) -> int:
        return len(self._sums)

    @property
    def total(self) -> np.ndarray:
        return np.sum(list(self._sums.values()), axis=0)

    def add(self, groups: np.ndarray, statistics: np.ndarray) -> None:
        """Add one row of `statistics` for each of the integer `groups`."""
        labels = mix(groups) % _MAX_GROUPS if self._pooled else groups
        for label, row in zip(labels.tolist(), statistics.astype(np.float64), strict=True):
            self._sums[label] = self._sums.get(label, 0) + row
        if len(self._sums) > _MAX_GROUPS:
            sums, self._sums, self._pooled = self._sums, {}, True
            self.add(np.array(list(sums)), np.stack(list(sums.values())))

    def scores(
        self, task: str, method: str, formulas: Callable[[np.ndarray], Mapping[str, np.ndarray]]
    ) -> list[Score]:
        """Apply `formulas`, which map (resample, …) totals to one array of values per metric.

        Methods with the same groups get the same resamples. Undefined scores are left out.
        """
        sums = np.stack([self._sums[label] for label in sorted(self._sums)])
        chances = np.full(len(sums), 1 / len(sums))
        draws = np.random.default_rng(0).multinomial(len(sums), chances, _RESAMPLES)
        totals = np.tensordot(np.vstack([np.ones(len(sums)), draws]), sums, axes=1)
        with np.errstate(invalid="ignore", divide="ignore"):
            values = formulas(totals)
        scores = []
        for metric, (value, *resampled) in values.items():
            if np.isfinite(value):
                with np.errstate(invalid="ignore"):  # a ratio is infinite where a resample is dry
                    bounds = np.nanquantile(resampled, [0.025, 0.975]).tolist()
                known = len(sums) > 1 and np.isfinite(bounds).all()
                low, high = bounds if known else (None, None)
                scores.append(Score(task, method, metric, float(value), low, high))
        return scores
