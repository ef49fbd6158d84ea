import json
import re

import numpy as np
import pytest

from allsky.config import flatten
from allsky.recipes.presets import load_recipe
from allsky.tracking.curves import Curve, store_curves
from allsky.tracking.runs import TrackedRun, create_run
from support import json_from, run_command

RUNS, STEPS = 500, 100_000


def long_run(number, recipe):
    """A finished synthetic run with a spike of one step, which is returned.

    Its curves go the way of any run's. MLflow's table of metrics gets only the last point of each:
    the report never reads a finished run's others, and writing them all would take hours.
    """
    random = np.random.default_rng(number)
    steps = np.arange(1, STEPS + 1)
    trend = 0.1 + number / 5000 + steps**-0.4
    losses = trend * random.normal(1, 0.03, STEPS)
    spike = int(random.integers(STEPS // 10, STEPS))
    losses[spike - 1] *= 2
    logged = steps[9::10]
    curves = {
        "loss": Curve(steps, losses),
        "val_loss": Curve(steps[99::100], trend[99::100]),
        "samples_per_s": Curve(logged, random.normal(900, 20, len(logged))),
        "data_wait_share": Curve(logged, random.uniform(0, 0.05, len(logged))),
        "train_seconds": Curve(logged, logged * 0.11),
    }
    settings = recipe | {"optimizer.rate": (1 + number // 5) / 1e4, "train.seed": number % 5}
    tags = {"synthetic": "true", "data_fingerprint": "made-up"}
    run = TrackedRun(create_run(f"long-{number}", settings, tags))
    last = {name: float(curve.values[-1]) for name, curve in curves.items()}
    run.log_metrics(STEPS, last | {"samples": 8 * STEPS, "flops": 1e12 * STEPS})
    store_curves(run, curves)
    run.end("FINISHED")
    return spike


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_500_long_runs_make_a_small_report_that_keeps_every_spike(tmp_path, monkeypatch):
    monkeypatch.setenv("ALLSKY_HOME", str(tmp_path))
    recipe = flatten(load_recipe("svtoa-tiny"))
    spikes = {f"long-{number}": long_run(number, recipe) for number in range(RUNS)}

    file = tmp_path / "report.html"
    assert json_from(run_command("report", "--out", file, "--json"))["covers"].startswith("500")
    assert file.stat().st_size < 20e6
    plot = json.loads(re.findall('"application/json">(.*?)</script>', file.read_text())[0])
    drawn = {s["label"]: s for s in plot["panels"][0]["series"] if s["mark"] == "faint"}
    for name, spike in spikes.items():
        at = drawn[name]["x"].index(spike)
        assert drawn[name]["y"][at] > 1.5 * drawn[name]["y"][at - 1]
