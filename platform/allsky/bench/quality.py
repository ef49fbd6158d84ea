"""The race to a baseline's final loss, for any two recipes.

Each side searches three rates on the validation split, with the first seed. Each seed is then
judged on the test split. The baseline's schedule ends at its time limit. Ours is tried at several
budgets, each a run of its own, to find the least at which it is as good on every measure.
"""

import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping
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

_log = logging.getLogger(__name__)

RATE_FACTORS = (0.5, 1, 2)
SEEDS = (0, 1, 2)
BASELINE_SECONDS = {"small": 70, "large": 1260}
# Of the baseline's time, which also bounds the ratio that can be shown.
_SHARES = tuple(2 ** (-half / 2) for half in range(9, -1, -1))
_FIRST_SHARE = _SHARES.index(1 / 8)
# At the large size, this gives both sides the same time for each rate.
_SEARCH_SECONDS = BASELINE_SECONDS["large"] / 8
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
    _finished: dict[str, Finish] = field(default_factory=dict)

    def run(self) -> list[Result]:
        limit_s = BASELINE_SECONDS[self.race.size]
        their_step_s, our_step_s = (self._step_seconds(side) for side in (self.baseline, self.ours))
        steps, our_steps = math.ceil(limit_s / their_step_s), limit_s / our_step_s
        factors, seeds = (RATE_FACTORS, SEEDS) if not self.race.quick else ((1,), SEEDS[:1])

        search_steps = min(steps, math.ceil(_SEARCH_SECONDS / their_step_s))
        their_factor, searched = _best(
            factors, lambda factor: self._baseline(factor, seeds[0], search_steps)
        )
        budgets = [math.ceil(share * our_steps) for share in _SHARES]
        our_factor, _ = _best(
            factors, lambda factor: self._ours(factor, seeds[0], budgets[_FIRST_SHARE])
        )

        races, curves = [], []
        for done, seed in enumerate(seeds):
            self.race.progress(done, len(seeds))
            theirs = self._baseline(their_factor, seed, steps)
            goal = self.score(theirs.job, "test")
            ours, found, tried = self._least_as_good(our_factor, seed, budgets, goal)
            races.append((ours, theirs, found, goal))
            curves += _curve("paper's recipe", seed, theirs) + [
                {
                    "run": f"allsky, seed {seed}",
                    "training seconds": f.seconds,
                    "validation loss": _final(f),
                }
                for f in sorted(tried, key=lambda f: f.seconds)
            ]
        chart = Chart(
            self.name, pd.DataFrame(curves), "training seconds", ["validation loss"], "run"
        )
        draw_chart(chart, self.race.plot, self.name, synthetic=searched.job.card.synthetic)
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

    def _least_as_good(
        self, factor: float, seed: int, budgets: list[int], goal: Scores
    ) -> tuple[Finish, Scores, list[Finish]]:
        """Walk down the budgets while ours is as good, or up until it is. Also gives all tried."""
        tried: dict[int, tuple[Finish, Scores]] = {}
        place = _FIRST_SHARE
        while 0 <= place < len(budgets) and place not in tried:
            finish = self._ours(factor, seed, budgets[place])
            tried[place] = finish, (found := self.score(finish.job, "test"))
            _log.info("seed %d, %.0f s: %s against %s", seed, finish.seconds, found, goal)
            place += -1 if self._as_good(found, goal) else 1
        good = [place for place, (_, found) in tried.items() if self._as_good(found, goal)]
        return *tried[min(good, default=max(tried))], [finish for finish, _ in tried.values()]

    def _as_good(self, found: Scores, goal: Scores) -> bool:
        return all(found[name] <= bound for name, bound in {**goal, **self.limits}.items())

    def _job(self, side: Side, factor: float, seed: int, changes: Mapping[str, Any]) -> Job:
        own = {"optimizer.rate": side.rate * factor, "train.seed": seed, "train.epochs": None}
        return bare_job(side.preset, self.store, {**side.changes, **_QUIET, **own, **changes})

    def _finish(self, side: Side, factor: float, seed: int, changes: Mapping[str, Any]) -> Finish:
        """A run of the search is not repeated when the race needs the same one."""
        key = f"{side.preset} at rate {side.rate * factor:g}, seed {seed}, {changes}"
        if key not in self._finished:
            finish = self._finished[key] = _train(self._job(side, factor, seed, changes))
            _log.info("%s: loss %.4g in %.0f s", key, _final(finish), finish.seconds)
        return self._finished[key]

    def _baseline(self, factor: float, seed: int, steps: int) -> Finish:
        changes = {"train.steps": steps, "train.validate_every": math.ceil(steps / _CURVE_POINTS)}
        return self._finish(self.baseline, factor, seed, changes)

    def _ours(self, factor: float, seed: int, steps: int) -> Finish:
        return self._finish(self.ours, factor, seed, {"train.steps": steps})

    def _step_seconds(self, side: Side) -> float:
        job = self._job(side, 1, SEEDS[0], {"train.steps": 10**4})
        loop, _ = job.start(World(device := local_device()), lambda event: None)
        marks = []
        for step in range(13):
            loop.step(job.feed.training(step, 0, 1), step)
            if device.type != "cpu":
                torch.accelerator.synchronize()
            marks.append(_seconds())
        return (marks[-1] - marks[2]) / 10


def _seconds() -> float:
    """On a CPU, time that the machine gave to other programs does not count."""
    if local_device().type == "cpu":
        return time.process_time() / torch.get_num_threads()
    return time.perf_counter()


def _best(factors: tuple[float, ...], train: Callable[[float], Finish]) -> tuple[float, Finish]:
    return min(((factor, train(factor)) for factor in factors), key=lambda pair: _final(pair[1]))


def _train(job: Job) -> Finish:
    times: list[float] = []
    val_losses: dict[int, float] = {}
    last_event_s = 0.0

    def watch(event: Event) -> None:
        nonlocal last_event_s
        for step, metrics in event.by_step.items() if isinstance(event, Measured) else ():
            if "val_loss" in metrics:
                val_losses[step] = metrics["val_loss"]
            if "samples_per_s" in metrics:
                times.append(_seconds() - last_event_s)
        last_event_s = _seconds()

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
