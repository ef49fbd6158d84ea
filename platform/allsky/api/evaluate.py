"""Scoring a model on a store."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from allsky.api.maps import flat_map_on
from allsky.api.models import model_folder
from allsky.api.progress import Progress, silently
from allsky.errors import UserError, unknown
from allsky.files import location
from allsky.models.card import read_card
from allsky.store.arrays import StoreReader
from allsky.store.record import SPLITS, Split, read_finished_record, require_kind

if TYPE_CHECKING:
    from allsky.inference.evaluation import Evaluation


def evaluate(
    model: str | os.PathLike[str],
    store: str | os.PathLike[str],
    *,
    split: Split = "test",
    max_samples: int | None = None,
    beside: Sequence[str | os.PathLike[str]] = (),
    plot: str | os.PathLike[str] | None = None,
    tasks: Sequence[str] = (),
    prompt: Literal["bank", "random", "searched"] = "bank",
    protocol: Literal["pooled", "paper"] = "pooled",
    batch_size: int = 32,
    workers: int = 0,
    progress: Progress = silently,
) -> "Evaluation":
    """Scores beside baselines, with 95% intervals. In this process, it uses a GPU if there is one.

    The options from `tasks` to `workers` are for models of frames.
    """
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    path = location(store)
    record, folder = read_finished_record(path), model_folder(model)
    card = read_card(folder)
    require_kind(record, "events" if card.frames else "chips", path)
    if not record.counts[split]:
        raise UserError(f"The '{split}' split of {path} is empty ({record.counts}). Try --split.")

    if card.frames:
        from allsky.inference.task_scorer import TaskScorer
        from allsky.inference.tasks import evaluate_tasks

        scorer = TaskScorer(
            folder, card, StoreReader(path), record, split, protocol, prompt, batch_size
        )
        with flat_map_on(workers) as flat_map:
            return evaluate_tasks(scorer, tasks, max_samples, flat_map, progress)

    if tasks or workers or (prompt, protocol) != ("bank", "pooled"):
        raise UserError("--task, --prompt, --protocol and --workers are for WeatherGFM models.")
    from allsky.inference.reconstruction import evaluate_reconstruction

    return evaluate_reconstruction(folder, path, split, max_samples, progress)
