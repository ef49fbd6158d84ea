"""Steady steps per second under Ray, DeepSpeed and MLflow, against the bare loop."""

import time
from collections.abc import Callable
from typing import Any

from allsky.bench.inputs import PLAIN_RECIPE, bare_job, noise_store
from allsky.bench.race import Race, Result, compare
from allsky.cluster.session import environment
from allsky.train.events import Event, Measured
from allsky.train.world import World, local_device

# By size: the preset, the batch, and the steps in a round.
_SHAPES = {"small": ("svtoa-tiny", 8, 120), "large": ("svtoa-small", 8, 45)}
_WARM_UP_SHARE = 1 / 3


def run(race: Race) -> list[Result]:
    """A lone worker runs DeepSpeed at stage 0, since it has no one to share with.

    Times are taken where the driver hears of a step, so they include all that lies between.
    """
    preset, batch_size, steps = _SHAPES[race.size]
    store = noise_store(race.folder, 160)
    changes: dict[str, Any] = PLAIN_RECIPE | {"train.batch_size": batch_size, "train.steps": steps}
    changes |= {"train.validate_every": steps, "train.checkpoint_every": steps}
    changes |= {"train.log_every": 5, "train.val_samples": batch_size}

    def steady_rate(run_with: Callable[[Callable], object]) -> float:
        heard_s: dict[int, float] = {}
        run_with(lambda step, *_: heard_s.setdefault(step, time.perf_counter()))
        first = min(step for step in heard_s if step >= _WARM_UP_SHARE * steps)
        return (steps - first) / (heard_s[steps] - heard_s[first])

    def bare(hear: Callable[[int], None]) -> None:
        def report(event: Event) -> None:
            if isinstance(event, Measured):
                hear(max(event.by_step))

        bare_job(preset, store, changes).run(World(local_device()), report)

    def whole() -> float:
        cluster = {"data.store": str(store), "cluster.workers": 1}
        return steady_rate(lambda hear: race.train(preset, changes | cluster, progress=hear))

    with environment({"ALLSKY_HOME": str(race.folder), "MLFLOW_TRACKING_URI": ""}):
        rates = race.rates(
            {
                "whole": whole,
                "bare": lambda: steady_rate(bare),
            },
            rounds=3,
        )
    return [
        compare("overhead", rates["whole"], rates["bare"], "steps/s"),
    ]
