"""SatVision-TOA: the encoder and its reconstruction head, with physical units in and out.

Masks hide cells of 8 × 8 pixels. Each of the 4 × 4 final tokens covers 4 × 4 cells, and a cell's
place within its token is its slot.
"""

import torch
from torch import Tensor, nn

from allsky.channels import match
from allsky.errors import UserError
from allsky.models.card import ModelCard
from allsky.models.sizes import SwinSize
from allsky.models.swin import SwinEncoder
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


class CellHead(nn.Module):
    """The paper's 1 × 1 convolution and pixel shuffle, with its weights grouped by slot.

    The grouping lets training predict the hidden cells alone.
    """

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(SLOTS, width, channels * CELL_PX**2))
        self.bias = nn.Parameter(torch.zeros(SLOTS, 1, channels * CELL_PX**2))
        nn.init.uniform_(self.weight, -(width**-0.5), width**-0.5)

    def forward(self, features: Tensor) -> Tensor:
        """From (slot, n, width) to (slot, n, channels, 8, 8)."""
        return torch.baddbmm(self.bias, features, self.weight).unflatten(2, (-1, CELL_PX, CELL_PX))


class SatVision(nn.Module):
    """Takes chips (B, channels, 128, 128) in percent and kelvin, with NaN for missing pixels."""

    offset: Tensor
    scale: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.card = card
        assert isinstance(card.architecture, SwinSize)
        self.encoder = SwinEncoder(card.architecture, len(card.channels))
        self.head = CellHead(self.encoder.out_width, len(card.channels))
        for name, values in card.scaling:
            per_channel = torch.tensor(values, device="cpu").view(-1, 1, 1)
            self.register_buffer(name, per_channel, persistent=False)

    @torch.no_grad()
    def inherit(self, parent: "SatVision") -> None:
        """Take a parent's weights. A band that it lacks starts with no effect on the features."""
        places = match(self.card.bands, parent.card.bands)
        own = [number for number, place in enumerate(places) if place is not None]
        theirs = [place for place in places if place is not None]
        self.encoder.patch_embed.proj.weight.zero_()
        for (name, weights), inherited in zip(
            self.named_parameters(), parent.parameters(), strict=True
        ):
            if name.startswith("head."):
                to, source = (w.unflatten(2, (-1, CELL_PX**2)) for w in (weights, inherited))
                to[:, :, own] = source[:, :, theirs]
            elif name == "encoder.patch_embed.proj.weight":
                weights[:, own] = inherited[:, theirs]
            else:
                weights.copy_(inherited)

    def forward(self, x: Tensor) -> Tensor:
        """The same as `embed`."""
        return self.embed(x)

    def embed(self, x: Tensor) -> Tensor:
        """Features (B, 8 · width, 4, 4), after the final norm."""
        return self._features(x).transpose(1, 2).unflatten(2, (SIDE, SIDE))

    def reconstruct(self, x: Tensor, mask: Tensor) -> Tensor:
        """The head's output for every pixel, shaped as `x`. mask: (B, 16, 16), True = hidden."""
        features = self._features(x, mask).flatten(0, 1)
        cells = self._physical(self.head(features.expand(SLOTS, -1, -1)))
        images = cells.new_empty(len(x), len(self.scale), CHIP_PX, CHIP_PX)
        to_cells(images).copy_(cells.view(to_cells(images).shape))
        return images

    def predict_cells(
        self, x: Tensor, mask: Tensor, tokens: Tensor, draws: Tensor | None = None
    ) -> Tensor:
        """What `pick_cells(self.reconstruct(x, mask), tokens)` gives, without the other cells."""
        features = self._features(x, mask, draws).flatten(0, 1)
        return self._physical(self.head(nn.functional.embedding(tokens, features)))

    def _features(
        self, x: Tensor, mask: Tensor | None = None, draws: Tensor | None = None
    ) -> Tensor:
        x = torch.as_tensor(x, dtype=torch.float32, device=self.scale.device)
        if x.shape[1:] != (len(self.scale), CHIP_PX, CHIP_PX):
            raise UserError(
                f"The input has shape {tuple(x.shape)}, and this model takes (batch, "
                f"{len(self.scale)}, {CHIP_PX}, {CHIP_PX}), in the order of `model.card.channels`."
            )
        if mask is not None:
            mask = torch.as_tensor(mask, dtype=torch.bool, device=x.device)
            if mask.shape != (len(x), CELLS, CELLS):
                raise UserError(
                    f"The mask has shape {tuple(mask.shape)}, and must be ({len(x)}, {CELLS}, "
                    f"{CELLS}): one value per {CELL_PX} × {CELL_PX} cell, True where hidden."
                )
        scaled = (x - self.offset).div_(self.scale).nan_to_num_(0.0, 0.0, 0.0)
        return self.encoder(scaled, mask, draws)

    def _physical(self, scaled: Tensor) -> Tensor:
        return torch.addcmul(self.offset, scaled.float(), self.scale)
