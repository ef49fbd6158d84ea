"""The race to a baseline's final loss, for any two recipes.

Each side searches three rates on the validation split, with the first seed. Each seed is then
judged on the test split. The baseline's schedule ends at its time limit. Ours is tried at growing
budgets, each a run of its own, until it is at least as good on every measure.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from allsky.bench.inputs import bare_job
from allsky.bench.race import Race, Result
from allsky.errors import Diverged
from allsky.report.charts import draw_chart
from allsky.store.record import Split
from allsky.studies.design import Chart
from allsky.train.events import Event, Measured
from allsky.train.job import Job
from allsky.train.world import World, local_device

RATE_FACTORS = (0.5, 1, 2)
SEEDS = (0, 1, 2)
BASELINE_SECONDS = {"small": 70, "large": 1260}
# Of the baseline's time, which also bounds the ratio that can be shown.
_SHARES = tuple(2 ** (-half / 2) for half in range(9, -1, -1))
_QUIET = {"train.validate_every": 10**9, "train.checkpoint_every": 10**9}
_CURVE_POINTS = 6

Scores = dict[str, float]
"""`loss`, and other measures. For each, lower is better."""


@dataclass(frozen=True)
class Side:
    preset: str
    changes: Mapping[str, Any]
    rate: float
    """The middle of its search."""


@dataclass(frozen=True)
class Finish:
    seconds: float
    """Of training steps, without validation."""
    job: Job
    val_losses: dict[int, float]


@dataclass(frozen=True)
class QualityRace:
    race: Race
    name: str
    store: Path
    ours: Side
    baseline: Side
    score: Callable[[Job, Split], Scores]
    limits: Mapping[str, float] = field(default_factory=dict)
    """The measures on which ours must meet a fixed bound, whatever the baseline does."""

    def run(self) -> list[Result]:
        limit_s = BASELINE_SECONDS[self.race.size]
        their_step_s, our_step_s = (self._step_seconds(side) for side in (self.baseline, self.ours))
        steps, our_steps = math.ceil(limit_s / their_step_s), limit_s / our_step_s
        factors, seeds = (RATE_FACTORS, SEEDS) if not self.race.quick else ((1,), SEEDS[:1])

        searched = {factor: self._baseline(factor, seeds[0], steps) for factor in factors}
        their_factor = min(searched, key=lambda factor: _final(searched[factor]))
        target = self.score(searched[their_factor].job, "val")
        our_factor, ladder = self._search(factors, our_steps, target)

        races, curves = [], []
        for done, seed in enumerate(seeds):
            self.race.progress(done, len(seeds))
            theirs = self._baseline(their_factor, seed, steps) if done else searched[their_factor]
            ladder = ladder if not done else _Ladder(self._finishes(our_factor, seed, our_steps))
            goal = self.score(theirs.job, "test")
            ours, found = self._first_as_good(ladder, goal, "test")
            races.append((ours, theirs, found, goal))
            curves += _curve("paper's recipe", seed, theirs) + [
                {
                    "run": f"allsky, seed {seed}",
                    "training seconds": f.seconds,
                    "validation loss": _final(f),
                }
                for f in ladder.finished
            ]
        chart = Chart(
            self.name, pd.DataFrame(curves), "training seconds", ["validation loss"], "run"
        )
        draw_chart(
            chart, self.race.plot, self.name, synthetic=searched[their_factor].job.card.synthetic
        )
        our_rate, their_rate = self.ours.rate * our_factor, self.baseline.rate * their_factor
        chosen = Result("rate chosen", our_rate, their_rate, "", our_rate / their_rate)
        return [*self._results(races, their_step_s), chosen]

    def _results(
        self, races: list[tuple[Finish, Finish, Scores, Scores]], their_step_s: float
    ) -> list[Result]:
        """A seed in which ours never caught up has the ratio 0."""
        by_seed = [
            Result(
                f"{self.name}, seed {seed}",
                ours.seconds,
                theirs.seconds,
                "s",
                theirs.seconds / ours.seconds if self._as_good(found, goal) else 0,
            )
            for seed, (ours, theirs, found, goal) in zip(SEEDS, races, strict=False)
        ]
        middle = sorted(by_seed, key=lambda result: result.ratio)[len(by_seed) // 2]
        results = [replace(middle, name=self.name), *by_seed]
        if self.baseline.changes.get("train.recompute"):
            kept = replace(self.baseline, changes={**self.baseline.changes, "train.recompute": 0})
            share = self._step_seconds(kept) / their_step_s
            name = f"{self.name}, baseline not recomputing"
            results.append(
                Result(name, middle.ours, middle.baseline * share, "s", middle.ratio * share)
            )
        for measure in races[0][3]:
            ours = statistics.median(found[measure] for _, _, found, _ in races)
            theirs = statistics.median(goal[measure] for _, _, _, goal in races)
            results.append(Result(f"test {measure}", ours, theirs, "", theirs / ours))
        return results

    def _search(
        self, factors: tuple[float, ...], steps: float, target: Scores
    ) -> tuple[float, "_Ladder"]:
        """The rate that gets there on the shortest budget, or else that ends lowest."""
        ladders = {factor: _Ladder(self._finishes(factor, SEEDS[0], steps)) for factor in factors}
        for rung in zip(*ladders.values(), strict=True):
            finishes = dict(zip(ladders, rung, strict=True))
            ranked = sorted(finishes, key=lambda factor: _final(finishes[factor]))
            for factor in (f for f in ranked if _final(finishes[f]) < math.inf):
                if self._as_good(self.score(finishes[factor].job, "val"), target):
                    return factor, ladders[factor]
        return ranked[0], ladders[ranked[0]]

    def _first_as_good(
        self, ladder: "_Ladder", goal: Scores, split: Split
    ) -> tuple[Finish, Scores]:
        for finish in ladder:
            if self._as_good(found := self.score(finish.job, split), goal):
                break
        return finish, found

    def _as_good(self, found: Scores, goal: Scores) -> bool:
        return all(found[name] <= bound for name, bound in {**goal, **self.limits}.items())

    def _job(self, side: Side, factor: float, seed: int, changes: Mapping[str, Any]) -> Job:
        own = {"optimizer.rate": side.rate * factor, "train.seed": seed, "train.epochs": None}
        return bare_job(side.preset, self.store, {**side.changes, **_QUIET, **own, **changes})

    def _baseline(self, factor: float, seed: int, steps: int) -> Finish:
        changes = {"train.steps": steps, "train.validate_every": math.ceil(steps / _CURVE_POINTS)}
        return _train(self._job(self.baseline, factor, seed, changes))

    def _finishes(self, factor: float, seed: int, whole_steps: float) -> Iterator[Finish]:
        for steps in sorted({math.ceil(share * whole_steps) for share in _SHARES}):
            yield _train(self._job(self.ours, factor, seed, {"train.steps": steps}))

    def _step_seconds(self, side: Side) -> float:
        job = self._job(side, 1, SEEDS[0], {"train.steps": 10**4})
        loop, _ = job.start(World(device := local_device()), lambda event: None)
        marks = []
        for step in range(13):
            loop.step(job.feed.training(step, 0, 1), step)
            if device.type != "cpu":
                torch.accelerator.synchronize()
            marks.append(time.perf_counter())
        return (marks[-1] - marks[2]) / 10


class _Ladder:
    """Our finishes at growing budgets, each trained when it is first asked for."""

    def __init__(self, coming: Iterator[Finish]) -> None:
        self.coming, self.finished = coming, list[Finish]()

    def __iter__(self) -> Iterator[Finish]:
        yield from list(self.finished)
        for finish in self.coming:
            self.finished.append(finish)
            yield finish


def _train(job: Job) -> Finish:
    times: list[float] = []
    val_losses: dict[int, float] = {}

    def watch(event: Event) -> None:
        if not isinstance(event, Measured):
            return
        for step, metrics in event.by_step.items():
            if "val_loss" in metrics:
                val_losses[step] = metrics["val_loss"]
            if "samples_per_s" in metrics:
                times.append(len(event.by_step) * job.train.batch_size / metrics["samples_per_s"])

    try:
        job.run(World(local_device()), watch)
    except Diverged:
        val_losses[job.steps] = math.inf
    return Finish(sum(times), job, val_losses)


def _final(finish: Finish) -> float:
    return finish.val_losses[finish.job.steps]


def _curve(name: str, seed: int, finish: Finish) -> list[dict[str, Any]]:
    return [
        {
            "run": f"{name}, seed {seed}",
            "training seconds": finish.seconds * step / finish.job.steps,
            "validation loss": loss,
        }
        for step, loss in finish.val_losses.items()
        if step
    ]
