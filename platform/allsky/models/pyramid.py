"""allsky's head for SatVision: a light decoder over the features of all four stages.

The paper's head makes 32 × 32 pixels of each final token in one matrix, which is most of a small
model and spends a short run learning to be smooth. This one refines a grid from coarse to fine.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allsky.models.chip_model import CELL_PX, SIDE
from allsky.models.swin import GRID, PATCH_PX

PYRAMID_LAYERS = ("top", "levels", "finer")

_FILL_SIGMA_TOKENS = 0.7
_KERNEL = 5


def _split(groups: Tensor) -> Tensor:
    """From row-major groups of 2 × 2 tokens, (B, n, 4 · width), to their grid (B, y, x, width)."""
    side = round(groups.shape[1] ** 0.5)
    tokens = groups.view(len(groups), side, side, 2, 2, -1)  # each group runs down its columns
    return tokens.permute(0, 1, 4, 2, 3, 5).reshape(len(groups), 2 * side, 2 * side, -1)


def _fill_hidden(grid: Tensor, mask: Tensor) -> Tensor:
    """Give hidden tokens a weighted mean of the visible ones' features, as a first guess."""
    visible = (~mask).repeat_interleave(2, dim=1).repeat_interleave(2, dim=2)[:, None]
    places = torch.arange(GRID, device=grid.device)
    distance = (places[:, None] - places).abs() / _FILL_SIGMA_TOKENS
    # The faint, wide tail reaches across holes where the Gaussian alone underflows.
    kernel = 1e3 * (torch.exp(-(distance**2) / 2) + 1e-5 / (1 + distance) ** 4)
    with torch.autocast(grid.device.type, enabled=False):
        features = grid.permute(0, 3, 1, 2).float()
        weight = (kernel @ visible.float() @ kernel).clamp(min=1e-30)
        filled = kernel @ (features * visible) @ kernel / weight
    return torch.where(visible, features, filled).permute(0, 2, 3, 1)


def start_at_zero(*layers: nn.Module) -> None:
    for layer in layers:
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)


class _Level(nn.Module):
    def __init__(self, encoder_width: int, width: int) -> None:
        super().__init__()
        self.lateral = nn.Linear(encoder_width, width)
        self.spread = nn.Conv2d(width, width, _KERNEL, padding=_KERNEL // 2, groups=width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        start_at_zero(self.mlp[-1])

    def forward(self, x: Tensor, groups: Tensor, mask: Tensor | None) -> Tensor:
        own = self.lateral(_split(groups))
        x = x + (own if mask is None else _fill_hidden(own, mask))
        return x + self.mlp(self.spread(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class Pyramid(nn.Module):
    """What the heads for pixels and for labels share, so that one can start from another."""

    def __init__(self, encoder_width: int) -> None:
        super().__init__()
        self.width = width = 2 * encoder_width
        self.top = nn.Linear(8 * encoder_width, 4 * width)
        self.levels = nn.ModuleList(_Level(encoder_width << stage, width) for stage in (2, 1, 0))
        self.finer = nn.ModuleList(nn.Linear(width, 4 * width) for _ in range(2))
        start_at_zero(self.finer)

    def features(self, stages: list[Tensor], mask: Tensor | None = None) -> Tensor:
        """(B, 32, 32, width)"""
        x = _split(self.top(stages[-1]))
        for level, finer, groups in zip(self.levels, self.finer, stages[2:0:-1], strict=False):
            x = level(x, groups, None)
            smooth = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear")
            x = smooth.permute(0, 2, 3, 1) + _split(finer(x).flatten(1, 2))
        return self.levels[-1](x, stages[0], mask)


class PyramidHead(Pyramid):
    """It sees the encoder's features, and which tokens were hidden, but no pixel."""

    def __init__(self, encoder_width: int, channels: int) -> None:
        super().__init__(encoder_width)
        self.level_of_band = nn.Linear(self.width, channels)
        self.detail = nn.Linear(self.width, channels * PATCH_PX**2)
        self.cell_means = nn.Linear(8 * encoder_width, channels * SIDE**2)
        start_at_zero(self.level_of_band, self.detail, self.cell_means)

    def forward(self, stages: list[Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
        """Scaled pixels, and each cell's mean as the final features alone tell it.

        A loss on the second keeps the deep stages learning, which the first could do without.
        """
        x = self.features(stages, mask)
        levels = self.level_of_band(x).permute(0, 3, 1, 2).contiguous()
        pixels = F.interpolate(levels, scale_factor=PATCH_PX, mode="bilinear")
        pixels = pixels + F.pixel_shuffle(self.detail(x).permute(0, 3, 1, 2), PATCH_PX)
        means = self.cell_means(stages[-1]).transpose(1, 2).unflatten(2, (SIDE, SIDE))
        return pixels, F.pixel_shuffle(means, SIDE)

    def by_band(self, channels: int) -> dict[str, Tensor]:
        """Views, with the band first, of the parameters that each band has its own part of."""
        return {
            name: parameter.unflatten(0, (channels, -1))
            for name, parameter in self.named_parameters()
            if name.startswith(("level_of_band.", "detail.", "cell_means."))
        }

    def as_cell_head(self) -> dict[str, Tensor]:
        """The weights of the paper's head that give each cell's mean."""
        weights = {"weight": self.cell_means.weight, "bias": self.cell_means.bias[:, None]}
        return {
            name: rows.unflatten(0, (-1, SIDE**2))
            .permute(1, 2, 0)
            .repeat_interleave(CELL_PX**2, dim=2)
            .detach()
            for name, rows in weights.items()
        }
