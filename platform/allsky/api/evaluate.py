"""Scoring a model on a store."""

import os
from typing import TYPE_CHECKING

from allsky.api.models import load
from allsky.api.progress import Progress, silently
from allsky.errors import unknown
from allsky.files import absolute
from allsky.store.record import SPLITS, Split, read_finished_record

if TYPE_CHECKING:
    from allsky.inference.evaluation import Evaluation


def evaluate(
    model: str | os.PathLike[str],
    store: str | os.PathLike[str],
    *,
    split: Split = "test",
    max_samples: int | None = None,
    progress: Progress = silently,
) -> "Evaluation":
    """Scores beside baselines, with 95% intervals. It runs on a GPU if there is one."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    read_finished_record(absolute(store))
    from allsky.inference.reconstruction import evaluate_reconstruction
    from allsky.train.world import local_device

    loaded = load(model).to(local_device())
    return evaluate_reconstruction(loaded, absolute(store), split, max_samples, progress)
