"""From a recipe and its store to a job, with every check that can be made before training."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from allsky.channels import channel, locate
from allsky.errors import UserError, listing
from allsky.models.card import ModelCard, Scaling, read_card
from allsky.recipes.recipe import Recipe
from allsky.recipes.state import RunFolder, RunState
from allsky.store import splits
from allsky.store.arrays import StoreReader
from allsky.store.feeds import ChipFeed
from allsky.store.packing import unpack
from allsky.store.record import read_finished_record, read_record, read_sources

if TYPE_CHECKING:
    from allsky.train.job import Job

_SCALING_CHIPS = 256
_SCALING_STRIDE_PX = 4


def plan_run(recipe: Recipe, store: Path, parent_folder: Path | None) -> RunState:
    """Decide all that a new run keeps to from then on."""
    record = read_finished_record(store)
    for split in ("train", "val"):
        if not record.counts[split]:
            raise UserError(
                f"{store} has no '{split}' samples ({record.counts}). Add some with "
                f"`allsky prepare … --out {store} --split {split}`, or prepare more data."
            )
    parent = read_card(parent_folder) if parent_folder else None
    wanted = recipe.data.channels or (parent.channels if parent else record.channels)
    places = locate(wanted, record.channels, f"The store {store}")
    channels = tuple(record.channels[place] for place in places)

    if parent is None:
        architecture = recipe.model
        feed = ChipFeed(StoreReader(store), record.counts, places)
        scaling = Scaling.fit(channels, _training_sample(feed), recipe.data.scaling)
    elif places != locate(parent.channels, record.channels, f"The store {store}"):
        raise UserError(
            f"data.channels differs from the bands of {recipe.train.init_from}, which are "
            f"{listing(parent.channels, most=14)}. Leave data.channels out."
        )
    else:
        architecture = parent.architecture.model_copy(update={"drop_path": recipe.model.drop_path})
        scaling = parent.scaling

    sources = read_sources(store, record)
    footprints = [source.footprint for source in sources if source.footprint]
    undated = any(s.footprint is None and s.counts["train"] + s.counts["val"] for s in sources)
    card = ModelCard(
        name=recipe.run.name,
        architecture=architecture,
        channels=channels,
        units=tuple(channel(name).unit for name in channels),
        scaling=scaling,
        origin=f"trained from {parent.name}, {parent.origin}" if parent else "trained from scratch",
        synthetic=record.synthetic or bool(parent and parent.synthetic),
        split_unverified=undated or bool(parent and parent.split_unverified),
        footprints=splits.merge([*footprints, *(parent.footprints if parent else ())]),
        data_fingerprint=record.fingerprint,
        recipe=recipe.model_dump(mode="json"),
    )
    return RunState(recipe=recipe, card=card, counts=record.counts, parent_folder=parent_folder)


def _training_sample(feed: ChipFeed) -> np.ndarray:
    """(channel, chip, y, x): pixels spread over the training split."""
    step = _SCALING_STRIDE_PX
    chips = [
        unpack(feed.read("train", rows)["chips"][:, :, ::step, ::step])
        for rows in feed.fixed("train", _SCALING_CHIPS)
    ]
    return np.concatenate(chips).swapaxes(0, 1)


def require_same_data(state: RunState, store: Path) -> None:
    """Refuse a store that is not the run's own, or an extension of it."""
    record = read_record(store)
    if state.card.data_fingerprint not in {s.fingerprint for s in read_sources(store, record)}:
        raise UserError(
            f"The run '{state.card.name}' began on other data than {store} holds (data.store was "
            f"{state.recipe.data.store}, with fingerprint {state.card.data_fingerprint}). "
            "Give it that store, or choose a new run.name."
        )


def make_job(recipe: Recipe, state: RunState, store: Path, folder: RunFolder) -> "Job":
    """The job that carries a run on from wherever it stands."""
    # PyTorch takes seconds to import, which a mistake found above should not wait for.
    from allsky.objectives.masked_image import MaskedImage
    from allsky.train.checkpoints import Checkpoints
    from allsky.train.job import Job

    places = locate(state.card.channels, read_record(store).channels, f"The store {store}")
    train = recipe.train
    return Job(
        card=state.card,
        objective=MaskedImage(recipe.objective, state.card),
        feed=ChipFeed(StoreReader(store), state.counts, places, train.seed, train.batch_size),
        steps=train.total_steps(state.counts["train"]),
        train=train,
        optimizer=recipe.optimizer,
        cluster=recipe.cluster,
        checkpoints=Checkpoints(folder.checkpoints, train.keep_checkpoints),
        journal=folder.journal,
        model_folder=folder.model,
        parent_folder=state.parent_folder,
    )
