"""What a model of chips can give: its labels, or else embeddings and reconstructions."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from allsky.channels import Channel
from allsky.errors import unknown
from allsky.inference.predict.netcdf import variable_name
from allsky.inference.predict.product import Product, Variable, cf_name
from allsky.models.card import ModelCard
from allsky.models.chip_model import CELLS, SIDE, ChipModel, pixel_mask
from allsky.models.folder import Model, load_model
from allsky.models.kernels import fast_linear_layers
from allsky.models.label_model import LabelModel
from allsky.models.sizes import SwinSize
from allsky.models.svtoa import SatVision
from allsky.sources.ground import Coordinate
from allsky.store.packing import CHIP_PX
from allsky.store.record import Labels
from allsky.train.world import local_device

EMBEDDING, RECONSTRUCTION = "embedding", "reconstruction"
RANGE_MARGIN = 0.1
"""How far beyond a band's usual range a value may lie unflagged, as a share of that range."""


def chip_task(card: ModelCard, task: str | None) -> str:
    """The task of that name, or the model's first."""
    if card.labels:
        known = [card.labels.name]
    else:
        known = [EMBEDDING] * isinstance(card.architecture, SwinSize) + [RECONSTRUCTION]
    if task not in (None, *known):
        raise unknown("task", str(task), known)
    return task or known[0]


def chip_network(model: Model, task: str | None) -> Callable[..., Tensor]:
    """From chips in physical units to a task's outputs."""
    task, device = chip_task(model.card, task), next(model.parameters()).device
    function: Callable[..., Tensor]
    if isinstance(model, LabelModel):
        function = model.predict
    elif isinstance(model, SatVision) and task == EMBEDDING:
        function = model.embed
    else:
        assert isinstance(model, ChipModel)
        function = partial(_from_surroundings, model)

    @torch.no_grad()
    def network(x: Tensor, *others: Tensor, **named: Tensor) -> Tensor:
        with fast_linear_layers(device):
            return function(x.to(device), *others, **named)

    return network


def _from_surroundings(model: ChipModel, x: Tensor) -> Tensor:
    """Training scores hidden cells alone, so each is taken from a pass in which it is hidden."""
    cells = torch.arange(CELLS, device=x.device)
    dark = ((cells[:, None] + cells) % 2 == 0).expand(len(x), -1, -1)
    output = torch.where(pixel_mask(dark), model.reconstruct(x, dark), model.reconstruct(x, ~dark))
    return output.masked_fill_(x.isnan(), torch.nan)


def _load(folder: Path, task: str) -> Callable[..., Tensor]:
    return chip_network(load_model(folder).to(local_device()), task)


def chip_product(
    folder: Path, card: ModelCard, task: str, bands: Sequence[Channel], optional: frozenset[str]
) -> Product:
    """`bands` are the input's matches for the card's."""
    if card.labels:
        out_px = 1 if card.labels.extent == "chip" else CHIP_PX
        variables = _label_variables(card.labels)
    elif task == EMBEDDING:
        assert isinstance(card.architecture, SwinSize)
        out_px, variables = SIDE, [_embedding(8 * card.architecture.width)]
    else:
        out_px, variables = CHIP_PX, [_band(place, band) for place, band in enumerate(bands)]
    margins = [RANGE_MARGIN * (band.high - band.low) for band in card.bands]
    return Product(
        task=task,
        load=partial(_load, folder, task),
        tile_px=CHIP_PX,
        out_px=out_px,
        variables=tuple(variables),
        inputs=tuple(band.name for band in bands),
        usual_values=tuple(
            (band.low - margin, band.high + margin)
            for band, margin in zip(card.bands, margins, strict=True)
        ),
        solar_zenith=card.solar_zenith,
        optional=optional,
    )


def _embedding(width: int) -> Variable:
    feature = Coordinate("feature", "feature", np.arange(width, dtype=np.int32), {"units": "1"})
    attributes = {"long_name": "the encoder's final features", "units": "1"}
    return Variable(EMBEDDING, attributes, range(width), (feature,))


def _band(place: int, band: Channel) -> Variable:
    attributes = {
        "long_name": f"{band.name}, reconstructed from its surroundings",
        "units": band.unit,
        "wavelength_um": band.wavelength_um,
    }
    return Variable(variable_name(band.name), attributes, range(place, place + 1))


def _label_variables(labels: Labels) -> list[Variable]:
    name = variable_name(labels.name)
    if not labels.classes:
        unit = {"units": labels.unit} if labels.unit else {}
        return [Variable(name, {"long_name": f"predicted {labels.name}"} | unit, range(1))]
    planes = range(len(labels.classes))
    ids = np.array(labels.class_ids or planes, np.int32)
    likeliest = {
        "long_name": f"the likeliest class of {labels.name}",
        "flag_values": ids,
        "flag_meanings": " ".join(map(cf_name, labels.classes)),
    }
    classes = (
        Coordinate("class", "class", ids, {"long_name": "class id"}),
        Coordinate("class_name", "class", np.array(labels.classes), {"long_name": "class name"}),
    )
    chances = {"long_name": f"probability of each class of {labels.name}", "units": "1"}
    return [
        Variable(name, likeliest, planes, class_ids=tuple(ids.tolist())),
        Variable(f"{name}_probability", chances, planes, classes),
    ]
