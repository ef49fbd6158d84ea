"""The named recipes, and reading one from a name or a YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from allsky.config import dotted, override, read_yaml
from allsky.errors import UserError, unknown
from allsky.models.sizes import (
    GFM_SIZES,
    PAPER_GFM_SIZES,
    SWIN_SIZES,
    Architecture,
    UnetSize,
    VitSize,
)
from allsky.objectives.settings import (
    InContextSettings,
    MaskedImageSettings,
    MaskedInContextSettings,
    ObjectiveSettings,
    SupervisedSettings,
)
from allsky.recipes.recipe import DEMO, DataSettings, Recipe
from allsky.tasks import ONE_CHANNEL_TASKS, SEVIR_TASKS, SEVIR_UNSEEN_TASKS
from allsky.train.optimizer_settings import OptimizerSettings
from allsky.train.settings import TrainSettings

T = TypeVar("T")
R = TypeVar("R", bound=Recipe)


def _svtoa(size: str, train: TrainSettings, store: str | None = None) -> Recipe:
    return Recipe(
        preset=f"svtoa-{size}",
        data=DataSettings(store=store),
        model=SWIN_SIZES[size].model_copy(
            update={"head": "pyramid", "init": "open", "drop_path": 0.0}
        ),
        objective=MaskedImageSettings(turns=True, min_crop_area=1),
        optimizer=OptimizerSettings(name="muon", rate=4e-3, base_width=32, epsilon=1e-5),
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


_ON_SEVIR = InContextSettings(tasks=SEVIR_TASKS, unseen_tasks=SEVIR_UNSEEN_TASKS)


def _gfm(
    size: str,
    train: TrainSettings,
    objective: InContextSettings = _ON_SEVIR,
    store: str | None = None,
    optimizer: Literal["adamw", "muon"] = "adamw",
    rate: float = 2e-3,
    base_width: int = 96,
) -> Recipe:
    return Recipe(
        preset=f"weathergfm-{size}",
        data=DataSettings(store=store),
        model=GFM_SIZES[size],
        objective=objective,
        optimizer=OptimizerSettings(
            name=optimizer, rate=rate, base_width=base_width, betas=(0.9, 0.95)
        ),
        train=train,
    )


def _gfm_paper(name: str, model: Architecture, objective: ObjectiveSettings) -> Recipe:
    """16 GPUs × 20 samples × 4 accumulated, at 1e-4 per 256 samples, down to 1e-5."""
    return Recipe(
        preset=f"weathergfm-{name}-paper",
        model=model,
        objective=objective,
        optimizer=OptimizerSettings(
            rate=5e-4, betas=(0.9, 0.95), warmup_share=0.1, final_rate_share=0.02, clip_norm=None
        ),
        train=TrainSettings(epochs=50, batch_size=1280, log_every=1),
    )


_MASKED_ON_SEVIR = MaskedInContextSettings(
    tasks=SEVIR_TASKS, unseen_tasks=SEVIR_UNSEEN_TASKS, tasks_per_step=8, turns=False
)
_ONE_SEVIR_TASK = SupervisedSettings(tasks=SEVIR_TASKS[:1], turns=False)
_LONG_RUN = TrainSettings(epochs=50, batch_size=1280)
_ALL_TASKS_EACH_STEP = _ON_SEVIR.model_copy(update={"tasks_per_step": 8})

PRESETS = {
    recipe.preset: recipe
    for recipe in (
        _svtoa(
            "tiny",
            TrainSettings(steps=300, batch_size=8, validate_every=100, checkpoint_every=100),
            store=f"{DEMO}abi",
        ),
        _svtoa("small", TrainSettings(epochs=50, batch_size=256)),
        _svtoa("base", TrainSettings(epochs=50, batch_size=1024)),
        _svtoa("large", TrainSettings(epochs=50, batch_size=2048)),
        _svtoa_paper("huge", batch_size=2048, rate=3e-4),
        _svtoa_paper("giant", batch_size=16384, rate=0.00159727),
        _gfm(
            "tiny",
            TrainSettings(steps=400, batch_size=16, validate_every=200),
            store=f"{DEMO}sevir",
            rate=1e-3,
            base_width=48,
        ),
        _gfm(
            "radar",
            TrainSettings(steps=3000, batch_size=32, validate_every=1000, val_samples=640),
            InContextSettings(tasks=ONE_CHANNEL_TASKS),
            optimizer="muon",
        ),
        *(_gfm(size, _LONG_RUN, _ALL_TASKS_EACH_STEP) for size in ("base", "large")),
        *(_gfm_paper(name, size, _MASKED_ON_SEVIR) for name, size in PAPER_GFM_SIZES.items()),
        _gfm_paper("vit", VitSize(width=512, depth=16, heads=8), _ONE_SEVIR_TASK),
        _gfm_paper("unet", UnetSize(), _ONE_SEVIR_TASK),
    )
}


def summary(recipe: Recipe) -> str:
    """A recipe in a line."""
    train = recipe.train
    length = f"{train.steps} steps" if train.steps else f"{train.epochs:g} epochs"
    return f"{recipe.model.summary}; {length} at batch {train.batch_size}"


def load_recipe(preset: str, changes: Mapping[str, Any] | None = None) -> Recipe:
    """A preset, or a YAML file of changes to the preset that it names, with further changes."""
    recipe, layers = named_or_written(preset, PRESETS, changes, "preset")
    return changed(recipe, *layers)


def named_or_written(
    name: str, table: Mapping[str, T], changes: Mapping[str, Any] | None, kind: str
) -> tuple[T, list[dict[str, Any]]]:
    """The entry that a name or a YAML file picks, with the file's changes and the given ones."""
    changes = dict(changes or {})
    if "preset" in changes:
        raise UserError(f"The {kind} is the first argument, and `preset` cannot be set as a key.")
    file = Path(name).expanduser()
    if name.lower() in table:
        return table[name.lower()], [changes]
    if not file.is_file():
        if file.suffix.lower() in (".yaml", ".yml"):
            raise UserError(f"{name} does not exist.")
        raise unknown(kind, name, table)
    written = read_yaml(file)
    base = written.pop("preset", None)
    if not isinstance(base, str):
        raise UserError(
            f"{file} must name the {kind} that it changes, as in `preset: {next(iter(table))}`."
        )
    if base.lower() not in table:
        raise unknown(kind, base, table)
    return table[base.lower()], [written, changes]


def changed(recipe: R, *layers: Mapping[str, Any]) -> R:
    merged: dict[str, Any] = {}
    for layer in layers:
        changes = dotted(layer, recipe)
        if "train.epochs" in changes:  # a length in epochs replaces an earlier one in steps
            merged["train.steps"] = None
        merged |= changes
    return override(recipe, merged)
