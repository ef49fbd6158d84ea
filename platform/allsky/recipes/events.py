"""The part of assembling a run that is particular to events and their tasks."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from allsky.errors import UserError, listing, unknown
from allsky.models.card import FramesCard, ModelCard, Scaling
from allsky.models.sizes import InContextSize, MaskedGfmSize
from allsky.objectives.settings import FrameSettings, InContextSettings
from allsky.recipes.recipe import Recipe
from allsky.schedule import fixed_rows
from allsky.store.arrays import StoreReader
from allsky.store.event_feed import EventFeed
from allsky.store.packing import unpack
from allsky.store.record import Split, StoreRecord, Stores
from allsky.store.windows import Windows
from allsky.tasks import ANY_CHANNEL, TASKS, Task

if TYPE_CHECKING:
    from allsky.objectives.base import Objective

STORE_KIND = "events"
_SCALING_FRAMES = 1024
_PROMPTS: dict[str, Literal["shared", "own", "none"]] = {
    "in-context": "shared",
    "masked-in-context": "own",
    "supervised": "none",
}


def _only(stores: Stores) -> tuple[Path, StoreRecord]:
    if len(stores) > 1:
        raise UserError("A model of frames trains on one store. Prepare all the events into one.")
    return next(iter(stores.items()))


def card_fields(recipe: Recipe, stores: Stores, parent: ModelCard | None) -> dict[str, Any]:
    """The tasks, each checked against the store and the model, and their channels' scaling."""
    store, record = _only(stores)
    settings, reader = recipe.objective, StoreReader(store)
    assert isinstance(settings, FrameSettings)
    tasks = [_on_store(task, recipe, record) for task in settings.tasks]
    for task in tasks:
        if problem := _problem(task, recipe, reader, record, ("train", "val")):
            raise UserError(f"The task '{task.name}' {problem}")
    offered = settings.unseen_tasks if isinstance(settings, InContextSettings) else ()
    unseen: list[Task] = []
    for row in offered:
        task = _on_store(row, recipe, record)
        problem = _problem(task, recipe, reader, record, ("train",))
        if problem and row not in TASKS.values():
            raise UserError(f"The unseen task '{task.name}' {problem}")
        if not problem and task.name not in (known.name for known in tasks + unseen):
            unseen.append(task)

    channels = list(dict.fromkeys(name for task in tasks + unseen for name in task.channels))
    for name in settings.thresholds.keys() - channels:
        raise unknown("channel in objective.thresholds", name, channels)
    inherited = (
        dict(zip(parent.channels, zip(*dict(parent.scaling).values(), strict=True), strict=True))
        if parent
        else {}
    )
    offset, scale = zip(
        *(inherited.get(n) or _fit(n, reader, record) for n in channels), strict=True
    )
    return {
        "channels": channels,
        "units": [record.encodings[name].unit for name in channels],
        "scaling": Scaling(offset=offset, scale=scale),
        "frames": FramesCard(
            tasks=tasks,
            unseen_tasks=unseen,
            cadence_s=record.cadence_s,
            native_px={name: record.encodings[name].size_px for name in channels},
            resampling=settings.resampling,
            thresholds=settings.thresholds,
        ),
    }


def _on_store(task: Task, recipe: Recipe, record: StoreRecord) -> Task:
    if ANY_CHANNEL not in task.channels:
        return task
    names = recipe.data.channels or record.channels
    if len(names) > 1:
        raise UserError(
            f"The task '{task.name}' is for one channel, and there are {listing(names)}. "
            f"Choose with data.channels={names[0]}."
        )
    spelled = {name.lower(): name for name in record.channels}
    return task.on(ANY_CHANNEL, spelled.get(names[0].lower(), names[0]))


def _problem(
    task: Task, recipe: Recipe, reader: StoreReader, record: StoreRecord, splits: tuple[Split, ...]
) -> str | None:
    """Why a task cannot be done, as the rest of a sentence."""
    if absent := [name for name in task.channels if name not in record.channels]:
        return (
            f"needs {listing(absent)}, and {reader.path} has {listing(record.channels)}. "
            "Choose other objective.tasks; weathergfm-radar takes any one channel."
        )
    if isinstance(size := recipe.model, InContextSize | MaskedGfmSize) and (
        len(task.input_slots) > size.max_inputs or len(task.target_slots) > size.max_targets
    ):
        return (
            f"takes {len(task.input_slots)} frames and gives {len(task.target_slots)}, and the "
            f"model has max_inputs={size.max_inputs} and max_targets={size.max_targets}."
        )
    for split in splits:
        if not len(Windows(reader, task, split, record.counts[split], split == "train")):
            return (
                f"needs {listing(task.channels)} over a span of {len(task.span)} frames, and no "
                f"'{split}' event of {reader.path} has that (events hold at most {record.frames}, "
                "and reflected light must be by day). Change objective.tasks, or add data."
            )
    return None


def _fit(name: str, reader: StoreReader, record: StoreRecord) -> tuple[float, float]:
    """A channel's mean and deviation, over frames spread across the training split."""
    lone_frames = Task(name="scaling", inputs={name: (0,)}, targets={name: (0,)})
    windows = Windows(reader, lone_frames, "train", record.counts["train"], daylight_only=True)
    index = fixed_rows(0, min(len(windows), _SCALING_FRAMES), len(windows)).index
    step = max(1, record.encodings[name].size_px // 32)
    blocks = [
        unpack(windows.read(part, "")[f"/{name}"][..., ::step, ::step], record.encodings[name])
        for part in np.array_split(index, -(-len(index) // 64))
    ]
    values = np.concatenate(blocks, dtype=np.float64)
    if not (deviation := float(np.nanstd(values))) > 0:
        raise UserError(f"{name} is the same everywhere in the training data: nothing to learn.")
    return float(np.nanmean(values)), deviation


def feed(recipe: Recipe, card: ModelCard, stores: Stores) -> EventFeed:
    assert card.frames
    (store, record), settings = _only(stores), recipe.objective
    return EventFeed(
        StoreReader(store),
        record.counts,
        record.encodings,
        card.frames.tasks,
        prompts=_PROMPTS[settings.kind],
        tasks_per_step=settings.tasks_per_step if isinstance(settings, InContextSettings) else 1,
        seed=recipe.train.seed,
        batch_size=recipe.train.batch_size,
        distinct_samples=recipe.data.samples,
    )


def objective(recipe: Recipe, card: ModelCard, stores: Stores) -> "Objective":
    from allsky.objectives.frames import FrameDecoder, FrameObjective
    from allsky.objectives.masked_in_context import MaskedInContext

    assert isinstance(recipe.objective, FrameSettings)
    kind = MaskedInContext if recipe.objective.kind == "masked-in-context" else FrameObjective
    return kind(recipe.objective, FrameDecoder(card, _only(stores)[1].encodings))
