"""Making a user's own network a preset."""

import re
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from allsky.config import describe
from allsky.errors import UserError
from allsky.models.registered import NETWORKS, code_digest
from allsky.models.sizes import CustomSize
from allsky.objectives.settings import FrameSettings, one_task
from allsky.recipes.presets import PRESETS, load_recipe
from allsky.recipes.recipe import Recipe


def register_model(
    name: str,
    network: Callable[..., Any],
    *,
    like: str = "svtoa-tiny",
    width: int | None = None,
    depth: int | None = None,
) -> Recipe:
    """Add the preset `name`: the preset `like`, with your `nn.Module` as its model.

    It is built as `network(in_channels, out_channels)`, with `width` and `depth` as keywords if
    they are given, and maps standardised (B, in_channels, y, x) to (B, out_channels, y, x). Like a
    preset of chips, it reconstructs them; like one of frames, it learns the first task.
    """
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,59}", name):
        raise UserError(f"'{name}' cannot name a preset. Use lower case, digits, `.`, `_` and `-`.")
    if name in PRESETS and name not in NETWORKS:
        raise UserError(f"'{name}' is one of allsky's presets. Choose another name.")
    if hasattr(network, "state_dict") and not isinstance(network, type):
        raise UserError("Register the class, not an instance: each worker builds its own.")
    base = load_recipe(like)
    objective, image_px = base.objective, getattr(base.model, "image_px", 128)
    if isinstance(objective, FrameSettings):
        objective = one_task(objective, objective.tasks[0]).model_copy(update={"saved_prompts": 3})
    try:
        size = CustomSize(
            name=name, code=code_digest(network), width=width, depth=depth, image_px=image_px
        )
    except ValidationError as error:
        raise UserError(describe(error)) from None
    # Muon is for a transformer's matrices, and one network's rate means nothing to another.
    optimizer = base.optimizer.model_copy(
        update={"name": "adamw", "rate": 1e-3, "base_width": width}
    )
    changes = {"preset": name, "model": size, "objective": objective, "optimizer": optimizer}
    NETWORKS[name], PRESETS[name] = network, base.model_copy(update=changes)
    return PRESETS[name]
