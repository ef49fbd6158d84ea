"""The named recipes, and reading one from a name or a YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from allsky.config import dotted, override, read_yaml
from allsky.errors import UserError, unknown
from allsky.models.sizes import SWIN_SIZES
from allsky.objectives.settings import MaskedImageSettings
from allsky.recipes.recipe import DEMO_ABI, DataSettings, Recipe
from allsky.train.settings import OptimizerSettings, TrainSettings


def _svtoa(size: str, rate: float, train: TrainSettings, store: str | None = None) -> Recipe:
    return Recipe(
        preset=f"svtoa-{size}",
        data=DataSettings(store=store),
        model=SWIN_SIZES[size],
        objective=MaskedImageSettings(),
        optimizer=OptimizerSettings(rate=rate),
        train=train,
    )


def _svtoa_paper(size: str, batch_size: int, rate: float) -> Recipe:
    """The released architecture, on the paper's one cycle: two thirds of the peak at each end."""
    return Recipe(
        preset=f"svtoa-{size}-paper",
        data=DataSettings(scaling="min-max"),
        model=SWIN_SIZES[size],
        objective=MaskedImageSettings(smoothing=0),
        optimizer=OptimizerSettings(
            rate=rate, warmup_share=0.3, start_rate_share=2 / 3, final_rate_share=2 / 3
        ),
        train=TrainSettings(epochs=50, batch_size=batch_size, log_every=1),
    )


PRESETS = {
    recipe.preset: recipe
    for recipe in (
        _svtoa(
            "tiny",
            5e-4,
            TrainSettings(steps=300, batch_size=8, validate_every=100, checkpoint_every=100),
            store=DEMO_ABI,
        ),
        _svtoa("small", 5e-4, TrainSettings(epochs=50, batch_size=256)),
        _svtoa("base", 5e-4, TrainSettings(epochs=50, batch_size=1024)),
        _svtoa("large", 4e-4, TrainSettings(epochs=50, batch_size=2048)),
        _svtoa_paper("huge", batch_size=2048, rate=3e-4),
        _svtoa_paper("giant", batch_size=16384, rate=0.00159727),
    )
}


def summary(recipe: Recipe) -> str:
    """A recipe in a line."""
    train = recipe.train
    length = f"{train.steps} steps" if train.steps else f"{train.epochs:g} epochs"
    return f"{recipe.model.summary}; {length} at batch {train.batch_size}"


def load_recipe(preset: str, changes: Mapping[str, Any] | None = None) -> Recipe:
    """A preset, or a YAML file of changes to the preset that it names, with further changes."""
    changes = dict(changes or {})
    if "preset" in changes:
        raise UserError("The preset is the first argument, and cannot be set as a key.")
    file = Path(preset).expanduser()
    if preset.lower() in PRESETS:
        return _changed(PRESETS[preset.lower()], changes)
    if not file.is_file():
        if file.suffix.lower() in (".yaml", ".yml"):
            raise UserError(f"{preset} does not exist.")
        raise unknown("preset", preset, PRESETS)

    written = read_yaml(file)
    base = written.pop("preset", None)
    if not isinstance(base, str):
        raise UserError(f"{file} must name the preset that it changes, as in `preset: svtoa-tiny`.")
    if base.lower() not in PRESETS:
        raise unknown("preset", base, PRESETS)
    return _changed(PRESETS[base.lower()], written, changes)


def _changed(recipe: Recipe, *layers: Mapping[str, Any]) -> Recipe:
    merged: dict[str, Any] = {}
    for layer in layers:
        changes = dotted(layer, recipe)
        if "train.epochs" in changes:  # a length in epochs replaces an earlier one in steps
            merged["train.steps"] = None
        merged |= changes
    return override(recipe, merged)
