"""What every model of chips does around its network: units, gaps and the layout of masks.

Masks hide cells of 8 × 8 pixels. Each of 4 × 4 tokens covers 4 × 4 cells, and a cell's place
within its token is its slot.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from allsky.errors import UserError
from allsky.models.card import ModelCard
from allsky.store.packing import CHIP_PX

CELL_PX = 8
CELLS = CHIP_PX // CELL_PX
SIDE = 4
"""Tokens along a chip, and cells along a token."""
SLOTS = SIDE * SIDE


def to_cells(images: Tensor) -> Tensor:
    """A view of (B, channels, y, x) as (slot y, slot x, B, token y, token x, channels, y, x)."""
    grid = images.unflatten(3, (SIDE, SIDE, -1)).unflatten(2, (SIDE, SIDE, -1))
    return grid.permute(3, 6, 0, 2, 5, 1, 4, 7)


def pick_cells(images: Tensor, tokens: Tensor) -> Tensor:
    """(slot, n, channels, y, x): the cells of `tokens` (slot, n), numbered across the batch."""
    slot = torch.arange(SLOTS, device=tokens.device)[:, None]
    sample, token = tokens // SLOTS, tokens % SLOTS
    return to_cells(images)[slot // SIDE, slot % SIDE, sample, token // SIDE, token % SIDE]


def pixel_mask(mask: Tensor) -> Tensor:
    """From (B, 16, 16) to (B, 1, 128, 128)."""
    return mask.repeat_interleave(CELL_PX, dim=1).repeat_interleave(CELL_PX, dim=2)[:, None]


class ChipInput(nn.Module):
    """Takes chips (B, channels, 128, 128) in percent and kelvin, with NaN for missing pixels."""

    offset: Tensor
    scale: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.card = card
        for name, values in card.scaling:
            per_channel = torch.tensor(values, device="cpu").view(-1, 1, 1)
            self.register_buffer(name, per_channel, persistent=False)

    def _checked(self, x: Tensor) -> Tensor:
        x = torch.as_tensor(x, dtype=torch.float32, device=self.scale.device)
        if x.shape[1:] != (len(self.scale), CHIP_PX, CHIP_PX):
            raise UserError(
                f"The input has shape {tuple(x.shape)}, and this model takes (batch, "
                f"{len(self.scale)}, {CHIP_PX}, {CHIP_PX}), in the order of `model.card.channels`."
            )
        return x

    def _scaled(self, x: Tensor) -> Tensor:
        return (self._checked(x) - self.offset).div_(self.scale).nan_to_num_(0.0, 0.0, 0.0)


class ChipModel(ChipInput, ABC):
    """Reconstructs hidden cells."""

    @abstractmethod
    def reconstruct(self, x: Tensor, mask: Tensor) -> Tensor:
        """The output for every pixel, shaped as `x`. mask: (B, 16, 16), True = hidden."""

    def predict_cells(
        self, x: Tensor, mask: Tensor, tokens: Tensor, draws: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Some cells of the reconstruction and, if it gives them, (B, channels, 16, 16) means of
        all cells. `draws` decide drop path."""
        return pick_cells(self.reconstruct(x, mask), tokens), None

    def _mask_for(self, x: Tensor, mask: Tensor) -> Tensor:
        mask = torch.as_tensor(mask, dtype=torch.bool, device=self.scale.device)
        if mask.shape != (len(x), CELLS, CELLS):
            raise UserError(
                f"The mask has shape {tuple(mask.shape)}, and must be ({len(x)}, {CELLS}, "
                f"{CELLS}): one value per {CELL_PX} × {CELL_PX} cell, True where hidden."
            )
        return mask

    def _physical(self, scaled: Tensor) -> Tensor:
        return torch.addcmul(self.offset, scaled.float(), self.scale)
