"""Forks: new runs that begin from another's checkpoint, with its optimiser's state."""

import re
from pathlib import Path

from allsky.errors import UserError, listing
from allsky.files import location
from allsky.recipes.assemble import make_job, require_same_data
from allsky.recipes.recipe import Recipe
from allsky.recipes.state import RunFolder, RunState
from allsky.train.checkpoints import Checkpoint, Checkpoints, fault_of
from allsky.train.journal import append_to_journal, read_journal

_OF_A_RUN = re.compile(r"(?P<run>.+?)(?:(?:@|/checkpoints/step-)(?P<step>\d+))?/?")


def plan_fork(recipe: Recipe) -> RunState:
    """The origin's card and splits, under the new recipe, which names the checkpoint in full."""
    assert recipe.run.fork_from and recipe.run.storage
    named = _OF_A_RUN.fullmatch(recipe.run.fork_from)
    assert named
    place = named["run"] if "/" in named["run"] else f"{recipe.run.storage}/{named['run']}"
    origin = RunFolder(location(place))
    if not (state := origin.read_state()):
        raise UserError(f"There is no run at {origin.path}. run.fork_from takes NAME or NAME@STEP.")
    kept = Checkpoints(origin.checkpoints, keep=1)
    step = int(named["step"] or max(kept.steps(), default=0))
    if step not in kept.steps():
        raise UserError(
            f"The run '{state.card.name}' has no checkpoint of that step. It keeps: "
            f"{listing(kept.steps()) or 'none'}."
        )
    if changes := state.changes(recipe, beside_forkable=True):
        raise UserError(
            f"A fork of '{state.card.name}' can change its optimiser's settings and its length, "
            f"but {'; '.join(changes)}. Use its settings, or start from a model's weights alone "
            "with train.init_from."
        )
    require_same_data(state, recipe)
    if fault := fault_of(kept.at(step)):
        raise UserError(f"The checkpoint {kept.at(step)} is damaged: {fault}. Fork another.")

    run = recipe.run.model_copy(update={"fork_from": str(kept.at(step))})
    recipe = recipe.model_copy(update={"run": run})
    card = state.card.model_copy(
        update={
            "name": run.name,
            "origin": f"forked at step {step} from {state.card.name}, {state.card.origin}",
            "recipe": recipe.model_dump(mode="json"),
        }
    )
    skips = state.earlier_skips + (state.recipe.train.skip_steps or 0)
    fork = RunState(recipe=recipe, card=card, counts=state.counts, earlier_skips=skips)
    if (steps := make_job(recipe, fork, origin).steps) <= step:
        raise UserError(f"A fork at step {step} must be longer than that, and has {steps} steps.")
    return fork


def copy_origin(checkpoint_folder: Path, folder: RunFolder) -> None:
    """Give a fork its first checkpoint, and the curves up to it, unless it already has one."""
    own = Checkpoints(folder.checkpoints, keep=1)
    if own.steps():
        return
    if not checkpoint_folder.exists():
        raise UserError(f"{checkpoint_folder} is no longer kept. Fork under a new run.name.")
    checkpoint = Checkpoint(checkpoint_folder)
    history = read_journal(RunFolder(checkpoint_folder.parents[1]).journal)
    last = checkpoint.manifest.step
    append_to_journal(folder.journal, ({step: values} for step, values in history if step <= last))
    checkpoint.copy_to(own.at(last))
