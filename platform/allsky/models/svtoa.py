"""SatVision-TOA: the encoder and its reconstruction head, with physical units in and out."""

import torch
from torch import Tensor, nn

from allsky.channels import match
from allsky.models.card import ModelCard
from allsky.models.chip_model import CELL_PX, SIDE, SLOTS, ChipModel, to_cells
from allsky.models.sizes import SwinSize
from allsky.models.swin import SwinEncoder
from allsky.store.packing import CHIP_PX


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


class SatVision(ChipModel):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        assert isinstance(card.architecture, SwinSize)
        self.encoder = SwinEncoder(card.architecture, len(card.channels))
        self.head = CellHead(self.encoder.out_width, len(card.channels))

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
        scaled = self._scaled(x)
        return self.encoder(scaled, None if mask is None else self._mask_for(x, mask), draws)
