"""From a recipe and its store to a job, with every check that can be made before training."""

from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from allsky.errors import UserError
from allsky.models.card import ModelCard, read_card
from allsky.models.sizes import SwinSize
from allsky.recipes import chips, events
from allsky.recipes.recipe import Recipe
from allsky.recipes.state import RunFolder, RunState
from allsky.store import splits
from allsky.store.record import read_finished_record, read_record, read_sources, require_kind

if TYPE_CHECKING:
    from allsky.train.job import Job


def _family(recipe: Recipe) -> ModuleType:
    """Each gives a `STORE_KIND`, and `card_fields`, `feed` and `objective`."""
    return chips if isinstance(recipe.model, SwinSize) else events


def plan_run(recipe: Recipe, store: Path, parent_folder: Path | None) -> RunState:
    """Decide all that a new run keeps to from then on."""
    record = read_finished_record(store)
    require_kind(record, _family(recipe).STORE_KIND, store)
    for split in ("train", "val"):
        if not record.counts[split]:
            raise UserError(
                f"{store} has no '{split}' samples ({record.counts}). Add some with "
                f"`allsky prepare … --out {store} --split {split}`, or prepare more data."
            )
    parent = read_card(parent_folder) if parent_folder else None
    inheriting = _with_architecture_of(parent, recipe) if parent else recipe

    sources = read_sources(store, record)
    footprints = [box for source in sources for box in source.footprints]
    undated = any(not s.footprints and s.counts["train"] + s.counts["val"] for s in sources)
    card = ModelCard(
        name=recipe.run.name,
        architecture=inheriting.model,
        origin=f"trained from {parent.name}, {parent.origin}" if parent else "trained from scratch",
        synthetic=record.synthetic or bool(parent and parent.synthetic),
        split_unverified=undated or bool(parent and parent.split_unverified),
        footprints=splits.merge([*footprints, *(parent.footprints if parent else ())]),
        data_fingerprint=record.fingerprint,
        recipe=recipe.model_dump(mode="json"),
        **_family(recipe).card_fields(inheriting, store, record, parent),
    )
    return RunState(recipe=recipe, card=card, counts=record.counts, parent_folder=parent_folder)


def _with_architecture_of(parent: ModelCard, recipe: Recipe) -> Recipe:
    if parent.architecture.kind != recipe.model.kind:
        raise UserError(
            f"train.init_from is a {parent.architecture.summary}, and {recipe.preset} trains a "
            f"{recipe.model.summary}. Choose a preset of the parent's kind."
        )
    own = recipe.model.model_dump(include={"drop_path"})
    return recipe.model_copy(update={"model": parent.architecture.model_copy(update=own)})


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
    from allsky.train.checkpoints import Checkpoints
    from allsky.train.job import Job

    record = read_record(store).model_copy(update={"counts": state.counts})
    feed = _family(recipe).feed(recipe, state.card, store, record)
    return Job(
        card=state.card,
        objective=_family(recipe).objective(recipe, state.card, record),
        feed=feed,
        steps=recipe.train.total_steps(feed.training_samples),
        train=recipe.train,
        optimizer=recipe.optimizer,
        cluster=recipe.cluster,
        checkpoints=Checkpoints(folder.checkpoints, recipe.train.keep_checkpoints),
        journal=folder.journal,
        model_folder=folder.model,
        parent_folder=state.parent_folder,
    )
