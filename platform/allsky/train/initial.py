"""The weights that a run begins with."""

from pathlib import Path

import torch

from allsky.models.card import ModelCard
from allsky.models.folder import Model, load_model, model_with
from allsky.models.svtoa import SatVision
from allsky.train.width import initial_model


def starting_model(
    card: ModelCard, parent_folder: Path | None, seed: int, base_width: int | None
) -> Model:
    """The parent's weights where it has them, and seeded ones for the rest."""
    parent = load_model(parent_folder) if parent_folder else None
    if parent and (card.frames or parent.card.bands == card.bands):
        return model_with(card, dict(parent.named_parameters()), parent_folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = initial_model(card, base_width)
    if isinstance(model, SatVision) and isinstance(parent, SatVision):
        model.inherit(parent)
    return model
