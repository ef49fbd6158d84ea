"""`allsky plan` against real runs on this CPU. A ratio is the estimate over the measurement."""

import resource
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import torch._dynamo  # every optimiser imports it, so it counts among the libraries

from allsky.bench.race import Race, Result
from allsky.recipes.assemble import make_job, plan_run
from allsky.recipes.presets import load_recipe
from allsky.recipes.recipe import Recipe
from allsky.recipes.state import RunFolder
from allsky.studies.plan import local_hardware, plan_job
from allsky.studies.plan_job import planned_job
from allsky.train.events import Measured
from allsky.train.world import World

# The estimate was developed on svtoa-tiny, weathergfm-tiny, and the paper's ViT and UNet, so none
# of those belongs here. Batches are cut until a step takes seconds.
_CASES: dict[str, dict[str, Mapping[str, Any]]] = {
    "small": {
        "svtoa-small": {"train.batch_size": 16, "train.steps": 5},
        "weathergfm-radar": {"data.channels": "vil", "train.steps": 16},
        "weathergfm-base-paper": {"train.batch_size": 1},
    },
    "large": {
        "svtoa-base": {"train.batch_size": 8, "train.micro_batch_size": 4, "train.recompute": 1},
        "weathergfm-base": {"train.batch_size": 2},
        "svtoa-large": {"train.batch_size": 8},
    },
}
_EVERY_CASE = {
    "cluster.workers": 0,
    "cluster.device": "cpu",
    "run.name": "bench",
    "train.steps": 4,
    "train.log_every": 1,
    "train.val_samples": 1,
}


def run(race: Race) -> list[Result]:
    """Each plan and each run has a new process, as it would from the command line."""
    # Not at the top, where those processes would load its file libraries too.
    from allsky.bench.inputs import noise_store, sevir_store

    chips, events = noise_store(race.folder, 64), sevir_store(race.folder, events=10)
    results = []
    for done, (preset, changes) in enumerate(_CASES[race.size].items()):
        race.progress(done, len(_CASES[race.size]))
        own = {"data.store": str(chips)}
        if not preset.startswith("svtoa"):
            own = {"data.store": str(events), "objective.saved_prompts": "1"}
        recipe = load_recipe(preset, {**_EVERY_CASE, **own, **changes})
        plan = _in_a_new_process(_plan, recipe)
        real = _in_a_new_process(_train, recipe, race.folder / preset)
        for name, estimate, unit in (
            ("step", plan["step_s"], "s"),
            ("step by the thread's clock", plan["step_s"], "s"),
            ("peak memory", plan["process_gb"] + plan["peak_gb"], "GB"),
            ("its rise in training", plan["peak_gb"], "GB"),
        ):
            ratio = estimate / real[name]
            results.append(Result(f"{preset}: {name}", estimate, real[name], unit, ratio))
    return results


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def _plan(recipe: Recipe) -> dict[str, Any]:
    job = planned_job(recipe)
    return plan_job(job, local_hardware(job))


def _train(recipe: Recipe, folder: Path) -> dict[str, float]:
    """The mean of the steps after the first, and the most memory resident during the whole run."""

    job = make_job(recipe, plan_run(recipe, None), RunFolder(folder))
    clocks = []

    def report(event: object) -> None:
        if isinstance(event, Measured) and any("loss" in row for row in event.by_step.values()):
            clocks.append((time.perf_counter(), time.thread_time()))

    before_bytes = psutil.Process().memory_info().rss
    job.run(World(torch.device("cpu")), report)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    wall_s, thread_s = (
        (each[-1] - each[0]) / (len(each) - 1) for each in zip(*clocks, strict=True)
    )
    return {
        "step": wall_s,
        "step by the thread's clock": thread_s,
        "peak memory": peak_bytes / 1e9,
        "its rise in training": (peak_bytes - before_bytes) / 1e9,
    }
