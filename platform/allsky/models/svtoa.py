"""SatVision-TOA: the encoder and its reconstruction head, with physical units in and out."""

import torch
from torch import Tensor, nn

from allsky.models.card import ModelCard
from allsky.models.chip_model import CELL_PX, SIDE, SLOTS, ChipModel, pick_cells, to_cells
from allsky.models.pyramid import PyramidHead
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

    def by_band(self, channels: int) -> dict[str, Tensor]:
        """Views, with the band first, of the parameters that each band has its own part of."""
        return {n: p.unflatten(2, (channels, -1)).movedim(2, 0) for n, p in self.named_parameters()}


class SatVision(ChipModel):
    head: CellHead | PyramidHead

    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        size, channels = card.architecture, len(card.channels)
        assert isinstance(size, SwinSize)
        self.encoder = SwinEncoder(size, channels)
        if size.head == "pyramid":
            self.head = PyramidHead(size.width, channels)
        else:
            self.head = CellHead(self.encoder.out_width, channels)

    def by_band(self) -> dict[str, Tensor]:
        """Views, with the band first, of the parameters that each band has its own part of."""
        views = {f"head.{n}": view for n, view in self.head.by_band(len(self.scale)).items()}
        return views | self.encoder.by_band()

    def forward(self, x: Tensor) -> Tensor:
        """The same as `embed`."""
        return self.embed(x)

    def embed(self, x: Tensor) -> Tensor:
        """Features (B, 8 · width, 4, 4), after the final norm."""
        return self.encoder(self._scaled(x))[-1].transpose(1, 2).unflatten(2, (SIDE, SIDE))

    def reconstruct(self, x: Tensor, mask: Tensor) -> Tensor:
        """The head's output for every pixel, shaped as `x`. mask: (B, 16, 16), True = hidden."""
        scaled, mask = self._scaled(x), self._mask_for(x, mask)
        stages = self.encoder(scaled, mask)
        if isinstance(self.head, PyramidHead):
            return self._physical(self.head(stages, mask)[0])
        cells = self._physical(self.head(stages[-1].flatten(0, 1).expand(SLOTS, -1, -1)))
        images = cells.new_empty(len(x), len(self.scale), CHIP_PX, CHIP_PX)
        to_cells(images).copy_(cells.view(to_cells(images).shape))
        return images

    def predict_cells(
        self, x: Tensor, mask: Tensor, tokens: Tensor, draws: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        stages = self.encoder(self._scaled(x), mask, draws)
        if isinstance(self.head, PyramidHead):
            pixels, means = self.head(stages, mask)
            return self._physical(pick_cells(pixels, tokens)), self._physical(means)
        features = nn.functional.embedding(tokens, stages[-1].flatten(0, 1))
        return self._physical(self.head(features)), None
