"""The named studies, and reading one from a name or a YAML file."""

from collections.abc import Mapping
from typing import Any

from allsky.config import dotted
from allsky.errors import UserError
from allsky.recipes.presets import changed, load_recipe, named_or_written
from allsky.studies import batch_size, prompts, scaling, search, task_mix, transfer
from allsky.studies.design import Study

STUDIES = {
    preset.name: preset
    for module in (scaling, prompts, task_mix, batch_size, search, transfer)
    for preset in module.PRESETS
}


def load_study(study: str, changes: Mapping[str, Any] | None = None) -> Study:
    """A study, or a YAML file of changes to one. The key `recipe` names what its cells train."""
    preset, layers = named_or_written(study, STUDIES, changes, "study")
    given = [layer.pop("recipe") for layer in layers if "recipe" in layer]
    recipe = load_recipe(str(given[-1])) if given else load_recipe(preset.recipe, preset.sizing)
    own_warmup = {"optimizer.warmup_steps": recipe.optimizer.warmup_steps}
    own = own_warmup if recipe.optimizer.warmup_steps is not None else {}
    kind: Any = Study.__class_getitem__(type(preset.design))
    base = changed(
        kind(**dict(recipe), study=preset.design), preset.changes, own, {"run.name": preset.name}
    )
    for key in (key for layer in layers for key in dotted(layer, base)):
        if key in preset.design.swept:
            raise UserError(
                f"This study sets {key} for each cell. Change {preset.design.swept[key]}."
            )
    return changed(base, *layers)
