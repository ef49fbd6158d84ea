"""Training a recipe to a registered model."""

import secrets
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from allsky.api.models import model_folder
from allsky.api.monitor import Monitor
from allsky.api.progress import Progress, log, silently
from allsky.channels import describe_match
from allsky.config import flatten, override
from allsky.errors import UserError, listing
from allsky.files import absolute, exclusive, home, require_absent
from allsky.models.card import read_card
from allsky.recipes.assemble import make_job, plan_run, require_same_data
from allsky.recipes.presets import load_recipe
from allsky.recipes.recipe import DEMO, Recipe
from allsky.recipes.state import RunFolder, RunResult, RunState
from allsky.store.record import read_record
from allsky.tracking.registry import register
from allsky.tracking.runs import TrackedRun, code_version, create_run
from allsky.train.events import Reporter
from allsky.train.journal import read_journal


def train(
    preset: str | Recipe, changes: Mapping[str, Any] | None = None, *, progress: Progress = silently
) -> RunResult:
    """Train and register a model. `changes` are by dotted key, as in `{"train.steps": 100}`.

    The same `run.name` again resumes that run or, if it has finished, returns its result.
    """
    recipe = resolve(
        override(preset, changes or {})
        if isinstance(preset, Recipe)
        else load_recipe(str(preset), changes)
    )
    assert recipe.run.storage and recipe.run.name
    folder = RunFolder(Path(recipe.run.storage, recipe.run.name))
    with exclusive(folder.path.with_name(f".{recipe.run.name}.lock"), f"the run {folder.path}"):
        if state := folder.read_state():
            state.require_same(recipe)
            require_same_data(state, recipe)
        else:
            state = _begin(recipe, folder)
        if state.result:
            log.info("The run '%s' has already finished.", recipe.run.name)
            return state.result

        assert state.run_id
        run = TrackedRun(state.run_id)
        for step, metrics in read_journal(folder.journal):
            run.log_metrics(step, metrics)
        monitor = Monitor(run, state.card, folder.pictures, progress)
        try:
            if not folder.model.exists():
                _execute(recipe, state, folder, monitor)
            result = _register(run, folder, monitor.resumed_from)
        except BaseException as error:
            run.end("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        run.end("FINISHED")
        folder.write_state(state.model_copy(update={"result": result}))
        return result


def resolve(recipe: Recipe) -> Recipe:
    """Give the run a name, and make every path absolute."""
    if recipe.data.store is None:
        raise UserError(
            f"{recipe.preset} needs data. Add data.store=PATH, for a store from `allsky prepare`."
        )
    stores = tuple(str(_store_path(store)) for store in recipe.data.stores)
    new_name = f"{recipe.preset}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    parent = recipe.train.init_from
    data = recipe.data.model_copy(update={"store": stores if len(stores) > 1 else stores[0]})
    storage = absolute(recipe.run.storage or home() / "runs")
    run = recipe.run.model_copy(
        update={"name": recipe.run.name or new_name, "storage": str(storage)}
    )
    if parent and not parent.startswith("models:"):
        recipe = override(recipe, {"train.init_from": str(absolute(parent))})
    return recipe.model_copy(update={"data": data, "run": run})


def _store_path(store: str) -> Path:
    if not store.startswith(DEMO):
        return absolute(store)
    from allsky.demo.stores import demo_store

    log.warning("No data.store was given, so this trains on SYNTHETIC demo data.")
    return demo_store(store.removeprefix(DEMO))


def _begin(recipe: Recipe, folder: RunFolder) -> RunState:
    require_absent(folder.path)
    parent = model_folder(recipe.train.init_from) if recipe.train.init_from else None
    state = plan_run(recipe, parent)
    card = state.card.model_copy(update={"code_version": code_version()})
    if parent:
        log.info("Starting from %s, with its architecture and scaling.", recipe.train.init_from)
        if not card.frames and (inherited := read_card(parent).bands) != card.bands:
            log.info(describe_match(card.bands, inherited))
        offered = read_record(Path(recipe.data.stores[0])).channels
        if not (card.frames or recipe.data.channels) and (
            extra := [n for n in offered if n not in card.channels]
        ):
            log.info(
                "The parent has no %s. To add any, name all bands in data.channels.", listing(extra)
            )
    run_id = create_run(
        card.name,
        flatten(recipe.model_copy(update={"model": card.architecture})),
        {
            "code_version": card.code_version,
            "data_fingerprint": str(card.data_fingerprint),
            "synthetic": str(card.synthetic).lower(),
        },
    )
    state = state.model_copy(update={"card": card, "run_id": run_id})
    folder.write_state(state)
    return state


def _execute(recipe: Recipe, state: RunState, folder: RunFolder, report: Reporter) -> None:
    log.info("Run '%s' is kept in %s.", state.card.name, folder.path)
    if recipe.cluster.workers == 0:
        from allsky.train.world import World, local_device

        make_job(recipe, state, folder).run(World(local_device(recipe.cluster.device)), report)
        return
    from allsky.cluster.session import ray_session

    with ray_session():
        from allsky.cluster.resources import place
        from allsky.cluster.trainer import run_on_ray

        placement = place(recipe.cluster)
        run_on_ray(make_job(recipe, state, folder).run, placement, report, folder.path / "ray")


def _register(run: TrackedRun, folder: RunFolder, resumed_from: int | None) -> RunResult:
    card = read_card(folder.model)
    assert card.step is not None and card.val_loss is not None
    label = "SYNTHETIC data" if card.synthetic else f"data {card.data_fingerprint}"
    description = (
        f"{card.name} was {card.origin} on {label}: validation loss {card.val_loss:.5f} at step "
        f"{card.step}. Channels: {', '.join(card.channels)}. The full card is card.json."
    )
    tags = {"val_loss": str(card.val_loss), "synthetic": str(card.synthetic).lower()}
    pictures = sorted(folder.pictures.glob("[!.]*.png"))
    return RunResult(
        run_id=run.id,
        name=card.name,
        model=register(run, card.name, folder.model, description, tags),
        folder=str(folder.model),
        picture=str(pictures[-1]) if pictures else None,
        step=card.step,
        resumed_from=card.step if resumed_from is None else resumed_from,
        val_loss=card.val_loss,
        synthetic=card.synthetic,
    )
