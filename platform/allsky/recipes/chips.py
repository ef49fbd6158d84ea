"""The part of assembling a run that is particular to chips."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from allsky.channels import channel, locate
from allsky.errors import UserError, listing
from allsky.models.card import ModelCard, Scaling
from allsky.objectives.settings import MaskedImageSettings
from allsky.recipes.recipe import Recipe
from allsky.store.arrays import StoreReader
from allsky.store.feeds import ChipFeed
from allsky.store.packing import unpack
from allsky.store.record import StoreRecord

if TYPE_CHECKING:
    from allsky.objectives.base import Objective

STORE_KIND = "chips"
_SCALING_CHIPS = 256
_SCALING_STRIDE_PX = 4


def card_fields(
    recipe: Recipe, store: Path, record: StoreRecord, parent: ModelCard | None
) -> dict[str, Any]:
    """The channels and their scaling."""
    wanted = recipe.data.channels or (parent.channels if parent else record.channels)
    places = locate(wanted, record.channels, f"The store {store}")
    channels = tuple(record.channels[place] for place in places)
    if parent is None:
        chips = ChipFeed(StoreReader(store), record.counts, places)
        scaling = Scaling.fit(channels, _training_sample(chips), recipe.data.scaling)
    elif places == locate(parent.channels, record.channels, f"The store {store}"):
        scaling = parent.scaling
    else:
        raise UserError(
            f"data.channels differs from the bands of {recipe.train.init_from}, which are "
            f"{listing(parent.channels, most=14)}. Leave data.channels out."
        )
    return {"channels": channels, "units": [channel(n).unit for n in channels], "scaling": scaling}


def _training_sample(chips: ChipFeed) -> np.ndarray:
    """(channel, chip, y, x): pixels spread over the training split."""
    step = _SCALING_STRIDE_PX
    blocks = [
        unpack(chips.read("train", rows)["chips"][:, :, ::step, ::step])
        for rows in chips.fixed("train", _SCALING_CHIPS)
    ]
    return np.concatenate(blocks).swapaxes(0, 1)


def feed(recipe: Recipe, card: ModelCard, store: Path, record: StoreRecord) -> ChipFeed:
    places = locate(card.channels, record.channels, f"The store {store}")
    return ChipFeed(
        StoreReader(store), record.counts, places, recipe.train.seed, recipe.train.batch_size
    )


def objective(recipe: Recipe, card: ModelCard, record: StoreRecord) -> "Objective":
    from allsky.objectives.masked_image import MaskedImage

    assert isinstance(recipe.objective, MaskedImageSettings)
    return MaskedImage(recipe.objective, card)
