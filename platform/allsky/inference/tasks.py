"""Evaluating a model of frames on each of its tasks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from allsky.errors import UserError, listing
from allsky.inference.evaluation import Evaluation, require_samples, usual_notes
from allsky.inference.task_scorer import SPREAD_SAMPLES, TaskScorer, involves_reflected_light
from allsky.maps import FlatMap
from allsky.metrics.fields import FSS_WINDOW_PX
from allsky.metrics.intervals import GroupSums, Score
from allsky.tasks import Task

_STRETCH_SAMPLES = 2048
_PROTOCOLS = {
    "pooled": f"physical units; counts pooled over valid pixels; FSS in {FSS_WINDOW_PX} px windows",
    "paper": "the paper's: per image, z-score RMSE, empty ratios as 0, warm pixels as events",
}


def evaluate_tasks(
    scorer: TaskScorer,
    names: Sequence[str],
    max_samples: int | None,
    flat_map: FlatMap,
    on_progress: Callable[[int, int], None],
) -> Evaluation:
    """Score the named tasks, or else all of the model's that the store has frames for."""
    card, frames = scorer.card, scorer.card.frames
    assert frames
    asked = [frames.task(name) for name in names] or [*frames.tasks, *frames.unseen_tasks]
    problems = {task.name: why for task in asked if (why := _problem(scorer, task))}
    tasks = [task for task in asked if task.name not in problems]
    if problems and (names or not tasks):
        name, why = next(iter(problems.items()))
        raise UserError(f"{scorer.reader.path} cannot score the task '{name}': {why}.")

    stretches = []
    for task in tasks:
        places = range(len(scorer.windows(task)))[:max_samples]
        stretches += [(task, places[n : n + _STRETCH_SAMPLES]) for n in places[::_STRETCH_SAMPLES]]
    total = sum(len(places) for _, places in stretches)
    sums: dict[tuple[str, str, str], GroupSums] = defaultdict(GroupSums)
    spreads: dict[str, GroupSums] = defaultdict(GroupSums)
    scored = left_out = 0
    for batch in flat_map(scorer.sums, stretches):
        for (method, channel), statistics in batch.by_method.items():
            sums[batch.task, method, channel].add(batch.events, statistics)
        if batch.spread is not None:
            spreads[batch.task].add(batch.events[: len(batch.spread)], batch.spread)
        scored, left_out = scored + len(batch.events), left_out + batch.left_out
        on_progress(scored + left_out, total)
    require_samples(scored, card, scorer.reader.path)

    scores: list[Score] = []
    for (name, method, channel), held in sums.items():
        scores += held.scores(name, method, partial(_scores, scorer, frames.task(name), channel))
    for name, held in spreads.items():
        scores += held.scores(name, "model", _spread)
    notes = usual_notes(card, scorer.record, left_out, min(map(len, sums.values())))
    notes += [f"Not scored: {name}, since {why}." for name, why in problems.items()]
    if unseen := [task.name for task in tasks if task in frames.unseen_tasks]:
        notes.append(f"Never trained on: {listing(unseen, most=99)}.")
    if spreads:
        notes.append(
            f"rmse_prompt_* is over the saved random prompts, on {SPREAD_SAMPLES} samples at most."
        )
    size_px = card.architecture.model_dump()["image_px"]
    prompt = (
        f"; {scorer.strategy} prompt" if card.architecture.kind.startswith("weathergfm") else ""
    )
    return Evaluation(
        model=card.name,
        split=scorer.split,
        samples=scored,
        left_out=left_out,
        protocol=f"{_PROTOCOLS[scorer.protocol]}; {frames.resampling} to {size_px} px{prompt}",
        data_fingerprint=scorer.record.fingerprint,
        synthetic=card.synthetic or scorer.record.synthetic,
        notes=notes,
        scores=scores,
        units=_units(scorer, tasks) if scorer.protocol == "pooled" else {},
    )


def _units(scorer: TaskScorer, tasks: Sequence[Task]) -> dict[str, str]:
    """Of the tasks whose targets all have one unit."""
    found = {t.name: {scorer.record.encodings[name].unit for name in t.targets} for t in tasks}
    return {name: min(units) for name, units in found.items() if len(units) == 1}


def _problem(scorer: TaskScorer, task: Task) -> str | None:
    card, record = scorer.card, scorer.record
    assert card.frames
    for name in task.channels:
        if name not in record.channels:
            return f"it needs {name}, and the store has {listing(record.channels)}"
        unit, size_px = card.units[card.channels.index(name)], card.frames.native_px[name]
        found = record.encodings[name]
        if (found.unit.lower(), found.size_px) != (unit.lower(), size_px):
            return (
                f"the model learnt {name} in {unit} on {size_px} px tiles, and the store has "
                f"{found.unit} on {found.size_px} px; prepare it to match"
            )
    if len(task.span) > 1 and record.cadence_s != card.frames.cadence_s:
        return (
            f"the model's frames are {card.frames.cadence_s / 60:g} minutes apart, and the "
            f"store's {record.cadence_s / 60:g}"
        )
    if not len(scorer.windows(task)):
        return (
            f"no '{scorer.split}' event has {listing(task.channels)} over {len(task.span)} frames"
        )
    return None


def _scores(
    scorer: TaskScorer, task: Task, channel: str, totals: np.ndarray
) -> dict[str, np.ndarray]:
    """From totals (resample, light, lead, statistic): over all leads, and then for each."""
    lights = {"": totals.sum(axis=1)}
    if involves_reflected_light(task):
        lights = {"_day": totals[:, 0], "_night": totals[:, 1]}
    latest = max(offset for _, offset in task.input_slots)
    leads = [
        (at - latest) * scorer.record.cadence_s / 60 for c, at in task.target_slots if c == channel
    ]
    of_channel = f"_{channel.lower()}" if len(task.targets) > 1 else ""
    parts = {}
    for light, by_lead in lights.items():
        parts[f"{of_channel}{light}"] = by_lead.sum(axis=1)
        for number, minutes in enumerate(leads if len(leads) > 1 else ()):
            parts[f"{of_channel}{light}_lead_{minutes:g}"] = by_lead[:, number]
    return {
        f"{metric}{suffix}": values
        for suffix, part in parts.items()
        for metric, values in scorer.scoring(channel).scores(part).items()
    }


def _spread(totals: np.ndarray) -> dict[str, np.ndarray]:
    rmse = np.sqrt(totals[..., 0] / totals[..., 1])
    return {
        "rmse_prompt_mean": rmse.mean(axis=1),
        "rmse_prompt_std": rmse.std(axis=1),
        "rmse_prompt_best": rmse.min(axis=1),
        "rmse_prompt_worst": rmse.max(axis=1),
    }
