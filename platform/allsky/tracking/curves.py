"""Training curves, thinned so that hundreds of long runs can be read and drawn.

MLflow gives a metric's history one row at a time, so a run that ends leaves its curves in a file.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from allsky.tracking.archive import Archive, RunRecord
from allsky.tracking.runs import TrackedRun

RATES = ("samples_per_s", "data_wait_share")
METRICS = ("loss", "val_loss", "train_seconds", *RATES)
KEPT_POINTS = 1000
KEPT_MEANS = 240

_FILE = "curves.json"
_TAG = "curves"


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, by_step: Mapping[int, float]) -> "Curve":
        steps = np.array(sorted(by_step), int)
        values = np.array([by_step[step] for step in steps.tolist()], float)
        return cls(steps[np.isfinite(values)], values[np.isfinite(values)])

    def thinned(self, points: int) -> "Curve":
        """At most so many: both ends, and the lowest and highest of each stretch between them."""
        count = len(self.steps)
        if count <= points:
            return self
        length = -(-count // ((points - 2) // 2))
        stretches = np.pad(self.values, (0, -count % length), "edge").reshape(-1, length)
        starts = np.arange(0, count, length)
        kept = np.unique(
            [0, count - 1, *starts + stretches.argmin(axis=1), *starts + stretches.argmax(axis=1)]
        )
        return Curve(self.steps[kept], self.values[kept])

    def averaged(self, points: int) -> "Curve":
        """At most so many: the mean of each stretch, at its middle."""
        if len(self.steps) <= points:
            return self
        edges = np.linspace(0, len(self.steps), points + 1).astype(int)
        middles = self.steps[(edges[:-1] + edges[1:]) // 2]
        return Curve(middles, np.add.reduceat(self.values, edges[:-1]) / np.diff(edges))


def _shortened(whole: Mapping[str, Curve]) -> dict[str, Curve]:
    """Losses keep their extremes, and rates their means. `mean_loss` is added."""
    curves = {
        name: curve.averaged(KEPT_MEANS) if name in RATES else curve.thinned(KEPT_POINTS)
        for name, curve in whole.items()
        if len(curve.steps)
    }
    return curves | ({"mean_loss": whole["loss"].averaged(KEPT_MEANS)} if "loss" in curves else {})


def save_curves(run: TrackedRun, history: Iterable[tuple[int, Mapping[str, float]]]) -> None:
    """From all of a run's metrics by step. Of a step that comes twice, the later counts."""
    by_metric: dict[str, dict[int, float]] = {name: {} for name in METRICS}
    for step, metrics in history:
        for name in metrics.keys() & by_metric.keys():
            by_metric[name][step] = metrics[name]
    store_curves(run, {name: Curve.of(by_step) for name, by_step in by_metric.items()})


def store_curves(run: TrackedRun, curves: Mapping[str, Curve]) -> None:
    short = {name: [side.tolist() for side in curve] for name, curve in _shortened(curves).items()}
    run.client.log_text(run.id, json.dumps(short), _FILE)
    run.set_tags({_TAG: _FILE})


def read_curves(archive: Archive, run: RunRecord) -> dict[str, Curve]:
    """Those that the run has, thinned. One that has resumed has outrun its file."""
    if _TAG in run.tags and run.status != "RUNNING" and (saved := archive.file(run, _FILE)):
        return {name: Curve(*map(np.array, sides)) for name, sides in json.loads(saved).items()}
    logged = (name for name in METRICS if name in run.metrics)
    return _shortened({name: Curve.of(archive.history(run, name)) for name in logged})
