"""Rates and initial weights that follow a model's width, so that one rate serves every width.

This is the maximal update parametrisation (μP), in the form that leaves the forward pass alone.
Each weight is compared with its namesake in the same architecture at the base width.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from allsky.errors import UserError
from allsky.models.card import ModelCard
from allsky.models.folder import Model, new_model, weightless_model


@dataclass(frozen=True)
class Growth:
    """A weight's sizes, as multiples of those at the base width. The default is no growth."""

    inputs: float = 1.0
    outputs: float = 1.0
    longer_side: float = 1.0

    def rate_factor(self, rule: str) -> float:
        """Makes a step change the layer's output by as much as at the base width."""
        if rule == "muon":
            # Its update's spectral norm goes as √(longer side), and should as √(outputs / inputs).
            return (self.outputs / self.inputs / self.longer_side) ** 0.5
        return 1 / self.inputs

    @property
    def spread_factor(self) -> float:
        """Of initial values. Features come to align with a readout, so its terms add up fully."""
        return 1 / self.inputs if self.outputs == 1 else self.inputs**-0.5


def weight_growth(card: ModelCard, base_width: int | None) -> dict[str, Growth]:
    """By name, for the weights that have another shape at the base width."""
    if base_width is None:
        return {}
    model, base = weightless_model(card), _base_shapes(card, base_width)
    if base.keys() != dict(model.named_parameters()).keys():
        raise UserError(
            f"This architecture has other parameters at width {base_width}, so its rates cannot "
            "follow its width. Set optimizer.base_width=null."
        )
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        name: _growth(weight.shape, base[name], is_table=id(weight) in tables)
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and weight.shape != base[name]
    }


@torch.no_grad()
def initial_model(card: ModelCard, base_width: int | None) -> Model:
    """A new model, whose weights have the spread that their layers' growth calls for.

    The spread at the base width is measured, so that any way of initialising a model will do.
    """
    model = new_model(card)
    if base_width and (growth := weight_growth(card, base_width)):
        base = new_model(_at_width(card, base_width))
        for name, grown in growth.items():
            weight = model.get_parameter(name)
            if spread := _rms(weight):
                weight.mul_(_rms(base.get_parameter(name)) * grown.spread_factor / spread)
    return model


def _at_width(card: ModelCard, width: int) -> ModelCard:
    # Not validated: this model is never run, so its heads need not divide its width.
    architecture = card.architecture.model_copy(update={"width": width})
    return card.model_copy(update={"architecture": architecture})


def _base_shapes(card: ModelCard, base_width: int) -> dict[str, torch.Size]:
    if not hasattr(card.architecture, "width"):
        raise UserError(
            "optimizer.base_width needs an architecture with a `width` setting. "
            "Set optimizer.base_width=null."
        )
    try:
        base = weightless_model(_at_width(card, base_width))
    except (ValueError, AssertionError) as error:  # PyTorch's layers refuse sizes with either
        raise UserError(
            f"This architecture cannot be built at a width of {base_width} ({error}). "
            "Set optimizer.base_width to a width that it can have, or to null."
        ) from None
    return {name: parameter.shape for name, parameter in base.named_parameters()}


def _growth(shape: torch.Size, base: torch.Size, *, is_table: bool) -> Growth:
    """A weight's inputs lie along its second axis. A table's row is picked, not summed."""
    inputs, base_inputs = (1, 1) if is_table else (shape[1], base[1])
    outputs = (shape.numel() // inputs) / (base.numel() // base_inputs)
    return Growth(inputs / base_inputs, outputs, max(shape) / max(base))


def _rms(weight: Tensor) -> float:
    return weight.square().mean().sqrt().item()
