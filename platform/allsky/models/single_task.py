"""The WeatherGFM paper's baselines, which learn one task each.

Their code was not released, so these follow the sizes that the paper gives.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allsky.models.blocks import RepeatedBlock
from allsky.models.card import ModelCard
from allsky.models.frames import FrameModel
from allsky.models.sizes import UnetSize, VitSize
from allsky.models.transformer import TransformerBlock, patchify, unpatchify, xavier_linears


class SingleTaskModel(FrameModel):
    """Called on standardised inputs (B, frames, y, x), with NaN for gaps."""

    takes_prompts = False

    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        (task,) = self.frames.tasks
        self.max_inputs, self.max_targets = len(task.input_slots), len(task.target_slots)


class Vit(SingleTaskModel):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        size = card.architecture
        assert isinstance(size, VitSize)
        self.patch_px = size.patch_px
        self.embed = nn.Linear(self.max_inputs * size.patch_px**2, size.width)
        self.position_tokens = nn.Parameter(0.02 * torch.randn(1, size.tokens, size.width))
        self.blocks = nn.Sequential(
            *(
                TransformerBlock(size.width, size.heads, size.tokens, size.mlp_width)
                for _ in range(size.depth)
            ),
            nn.LayerNorm(size.width, eps=1e-6),
        )
        self.head = nn.Linear(size.width, self.max_targets * size.patch_px**2)
        xavier_linears(self)

    def forward(self, query: Tensor) -> Tensor:
        x = self.embed(patchify(query.nan_to_num(), self.patch_px)) + self.position_tokens
        return unpatchify(self.head(self.blocks(x)), self.patch_px).float()


class ResidualBlock(RepeatedBlock):
    def __init__(self, inputs: int, outputs: int, side_px: int) -> None:
        super().__init__(inputs * side_px**2, 3 * (inputs + outputs) * side_px**2)
        self.layers = nn.Sequential(
            *_normed_convolution(inputs, outputs), *_normed_convolution(outputs, outputs)
        )
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.run(self.layers, x)


def _normed_convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]


class Unet(SingleTaskModel):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        size = card.architecture
        assert isinstance(size, UnetSize)
        widths = [size.width * multiplier for multiplier in size.multipliers]

        def stage(inputs: int, level: int) -> nn.Sequential:
            return nn.Sequential(
                *(
                    ResidualBlock(
                        widths[level] if n else inputs, widths[level], size.image_px >> level
                    )
                    for n in range(size.blocks)
                )
            )

        self.embed = nn.Conv2d(self.max_inputs, size.width, 3, padding=1)
        self.down = nn.ModuleList(map(stage, [size.width, *widths], range(len(widths))))
        levels_up = reversed(range(len(widths) - 1))
        self.up = nn.ModuleList(stage(widths[n + 1] + widths[n], n) for n in levels_up)
        self.head = nn.Sequential(*_normed_convolution(widths[0], self.max_targets))

    def forward(self, query: Tensor) -> Tensor:
        x, skips = self.embed(query.nan_to_num()), []
        for level, stage in enumerate(self.down):
            x = stage(F.avg_pool2d(x, 2) if level else x)
            skips.append(x)
        for stage, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skip], dim=1))
        return self.head(x).float()
