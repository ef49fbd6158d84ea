"""Masked-image modelling: L1 on the hidden pixels."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from allsky.channels import nearest
from allsky.models.card import ModelCard, Scaling
from allsky.models.chip_model import CELL_PX, CELLS, SIDE, SLOTS, ChipModel, pick_cells, pixel_mask
from allsky.objectives.augment import (
    crop_boxes,
    decode,
    drop_path_draws,
    flip_and_turn,
    resized_crop,
)
from allsky.objectives.base import Objective, to_device
from allsky.objectives.settings import MaskedImageSettings
from allsky.pictures import Picture, Strip
from allsky.schedule import Batch, uniform

_CELL_MEAN_PIXELS = 12
"""The error of a cell's mean weighs as much as that of so many hidden pixels."""
_PICTURED_CHIPS = 2
_PICTURED_WAVELENGTHS_UM = (0.86, 11.0)


def draw_masks(keys: np.ndarray, ratio: float) -> np.ndarray:
    """(sample, 16, 16), True for the hidden cells, of which every sample has equally many."""
    ranks = uniform(keys, "mask", CELLS**2).argsort(axis=1)
    return (ranks < math.ceil(ratio * CELLS**2)).reshape(-1, CELLS, CELLS)


def _hidden_tokens(hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each slot, the tokens whose cell there is hidden, and which of those only pad."""
    by_slot = hidden.reshape(-1, SIDE, SIDE, SIDE, SIDE).transpose(2, 4, 0, 1, 3).reshape(SLOTS, -1)
    # Rounded up, so that kernels and the allocator meet few distinct shapes.
    longest = max(1, math.ceil(by_slot.sum(axis=1).max() / 8)) * 8
    tokens = np.argsort(~by_slot, axis=1, kind="stable")[:, :longest]
    return tokens, ~np.take_along_axis(by_slot, tokens, axis=1)


@dataclass(frozen=True)
class MaskedChips:
    """Chips and their masks, with the hidden cells listed as `pick_cells` lists them."""

    chips: Tensor
    mask: Tensor
    drop_path_draws: Tensor | None
    tokens: Tensor
    targets: Tensor
    weights: Tensor
    """Per target pixel: one over its channel's range, or 0 if it is missing or only pads."""
    mean_weights: Tensor
    """The same for each sample and channel."""
    count: Tensor
    task: str = "reconstruction"


class MaskedImage(Objective):
    """The loss is in the paper's units, whatever scaling the model uses inside."""

    def __init__(self, settings: MaskedImageSettings, card: ModelCard) -> None:
        self.settings, self.card, self.size = settings, card, card.architecture
        ranges = np.array(Scaling.released(card.bands).scale, np.float32)
        self._channel_weights = 1 / ranges[:, None, None]

    def example(self, batch: Batch, device: torch.device, *, training: bool) -> MaskedChips:
        keys, chips = batch["key"], decode(batch["chips"], device)
        if training and self.settings.min_crop_area < 1:
            boxes = crop_boxes(keys, self.settings.min_crop_area)
            chips = resized_crop(chips, to_device(boxes, device))
        if training and self.settings.turns:
            chips = flip_and_turn(chips, keys)
        draws = drop_path_draws(self.size, keys, device) if training else None

        ratio = self.settings.mask_ratio
        mask = draw_masks(keys, ratio if training else self.settings.val_mask_ratio or ratio)
        listed, padding = _hidden_tokens(mask & (batch["weight"] > 0)[:, None, None])
        tokens = to_device(listed, device)
        targets = pick_cells(chips, tokens)
        cell_weights = to_device(~padding[:, :, None, None, None] * self._channel_weights, device)
        weights = torch.where(targets.isnan(), 0.0, cell_weights)
        return MaskedChips(
            chips=chips,
            mask=to_device(mask, device),
            drop_path_draws=draws,
            tokens=tokens,
            targets=targets.nan_to_num_(0.0),
            weights=weights,
            mean_weights=to_device(
                batch["weight"][:, None, None, None] * self._channel_weights, device
            ),
            count=weights.count_nonzero(),
        )

    def loss_sum(self, model: ChipModel, example: MaskedChips) -> Tensor:
        cells, means = model.predict_cells(
            example.chips, example.mask, example.tokens, example.drop_path_draws
        )
        errors = (cells - example.targets) * example.weights
        if not errors.requires_grad:
            return errors.abs().sum()
        minimised = self._l1(errors)
        if means is not None:
            truth = torch.nn.functional.avg_pool2d(example.chips, CELL_PX)
            coarse = (means - truth.nan_to_num()) * example.mean_weights * truth.isfinite()
            minimised = minimised + _CELL_MEAN_PIXELS * self._l1(coarse)
        # The value stays plain L1, whatever is minimised, so that runs compare.
        return errors.detach().abs().sum() + (minimised - minimised.detach())

    def _l1(self, errors: Tensor) -> Tensor:
        """L1's gradient jumps at zero, so rounding alone flips it for a few pixels in every batch,
        and Adam makes a full step of each flip: runs on different worker counts would part within
        ten steps."""
        if not self.settings.smoothing:
            return errors.abs().sum()
        return (errors * (errors.detach() / self.settings.smoothing).clamp_(-1, 1)).sum()

    def picture(self, model: ChipModel, example: MaskedChips) -> Picture:
        chips, mask = example.chips[:_PICTURED_CHIPS], example.mask[:_PICTURED_CHIPS]
        output, hidden = model.reconstruct(chips, mask), pixel_mask(mask)
        images = {
            "truth": chips,
            "model input": chips.masked_fill(hidden, torch.nan),
            "reconstruction": output,
            "visible pixels pasted back": torch.where(hidden, output, chips),
        }
        channels = self.card.channels
        places = [nearest(self.card.bands, um) for um in _PICTURED_WAVELENGTHS_UM]
        strips = [
            Strip(
                channels[place],
                self.card.units[place],
                {caption: image[chip, place].cpu().numpy() for caption, image in images.items()},
            )
            for chip in range(len(chips))
            for place in [place for place in places if place is not None] or [0]
        ]
        return Picture("reconstructions", strips)
