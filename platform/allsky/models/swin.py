"""The SwinV2 encoder as NASA released it, with its mask token and its extra norms."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from allsky.models.blocks import RepeatedBlock
from allsky.models.sizes import EncoderSize
from allsky.models.windows import WINDOW, PositionBias, WindowAttention, window_order
from allsky.store.packing import CHIP_PX

PATCH_PX = 4
GRID = CHIP_PX // PATCH_PX
_NORM3_EVERY = 6
_OPEN_EMBEDDING_BIAS, _OPEN_BRANCH_GAIN = 2.0, 0.2


class Reorder(nn.Module):
    """Lists a grid's tokens in another order."""

    order: Tensor

    def __init__(self, held: Tensor, wanted: Tensor) -> None:
        """Both orders are given as row-major token numbers."""
        super().__init__()
        order = held.argsort()[wanted]
        self.needed = not torch.equal(held, wanted)
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.order) if self.needed else x


class SwinBlock(RepeatedBlock):
    """A post-norm block. Its stage hands it the tokens in the order of its own windows."""

    def __init__(self, width: int, heads: int, grid: int, shift: int, norm3: bool) -> None:
        window = min(WINDOW, grid)
        super().__init__(grid**2 * width, grid**2 * ((18 + norm3) * width + heads * window**2))
        self.position_bias = PositionBias(heads, grid, window, shift)
        self.attn = WindowAttention(width, heads)
        self.norm1 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width)
            )
        )
        self.norm2 = nn.LayerNorm(width)
        self.norm3 = nn.LayerNorm(width) if norm3 else nn.Identity()

    def forward(self, x: Tensor, gates: Tensor | None) -> Tensor:
        """x: (B, tokens, width); gates: (2, B, 1, 1), the drop-path factor of each branch."""
        return self.run(self._branches, x, self.position_bias(), gates)

    def _branches(self, x: Tensor, bias: Tensor, gates: Tensor | None) -> Tensor:
        branch = self.norm1(self.attn(x, bias))
        x = x + branch if gates is None else torch.addcmul(x, branch, gates[0])
        branch = self.norm2(self.mlp(x))
        x = x + branch if gates is None else torch.addcmul(x, branch, gates[1])
        return self.norm3(x)


class SwinStage(nn.Module):
    """Blocks at one resolution, then the merging of 2 × 2 tokens. Row-major in and out.

    All but attention acts on tokens one by one, so their order matters to nothing else. One gather
    between blocks therefore replaces the usual roll, partition, reversal and roll back.
    """

    def __init__(self, width: int, depth: int, heads: int, grid: int, merge: bool) -> None:
        super().__init__()
        window = min(WINDOW, grid)
        shifts = [window // 2 * (number % 2) * (grid > window) for number in range(depth)]
        self.blocks = nn.ModuleList(
            SwinBlock(width, heads, grid, shift, norm3=(number + 1) % _NORM3_EVERY == 0)
            for number, shift in enumerate(shifts)
        )
        with torch.device("cpu"):
            row_major = torch.arange(grid * grid)
            # Each 2 × 2 group goes down its columns first, as in the released weights.
            merged = row_major.view(grid // 2, 2, grid // 2, 2).permute(0, 2, 3, 1).flatten()
            orders = [row_major, *(window_order(grid, window, shift) for shift in shifts)]
            self.reorders = nn.ModuleList(
                map(Reorder, orders, [*orders[1:], merged if merge else row_major])
            )
        self.downsample = None
        if merge:
            reduction = nn.Linear(4 * width, 2 * width, bias=False)
            self.downsample = nn.Sequential(
                OrderedDict(reduction=reduction, norm=nn.LayerNorm(2 * width))
            )

    def forward(self, x: Tensor, gates: Tensor | None) -> tuple[Tensor, Tensor]:
        """The tokens, before and after any merging. Those before are in groups of 2 × 2."""
        for number, block in enumerate(self.blocks):
            x = block(self.reorders[number](x), None if gates is None else gates[number])
        x = self.reorders[-1](x)
        if self.downsample is None:
            return x, x
        groups = x.reshape(len(x), -1, 4 * x.shape[-1])
        return groups, self.downsample(groups)


class PatchEmbedding(nn.Module):
    """From (B, channels, y, x) to row-major tokens."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, width, PATCH_PX, stride=PATCH_PX)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x).flatten(2).transpose(1, 2))


class SwinEncoder(nn.Module):
    """Scaled chips to a 4 × 4 grid of features."""

    drop_rates: Tensor
    norm: nn.Module

    def __init__(self, size: EncoderSize, channels: int) -> None:
        super().__init__()
        self.depths, self.out_width = size.depths, 8 * size.width
        self.patch_embed = PatchEmbedding(channels, size.width)
        self.mask_token = nn.Parameter(torch.empty(1, 1, size.width))
        self.layers = nn.ModuleList(
            SwinStage(size.width << stage, depth, heads, GRID >> stage, merge=stage < 3)
            for stage, (depth, heads) in enumerate(zip(size.depths, size.heads, strict=True))
        )
        self.norm = nn.LayerNorm(self.out_width)
        rates = torch.linspace(0, size.drop_path, sum(size.depths), device="cpu")
        self.register_buffer("drop_rates", rates.view(-1, 1, 1), persistent=False)
        if not self.mask_token.is_meta:
            self._initialise(size.init)

    def by_band(self) -> dict[str, Tensor]:
        return {"encoder.patch_embed.proj.weight": self.patch_embed.proj.weight.transpose(0, 1)}

    def _initialise(self, kind: str) -> None:
        if kind == "open":
            # The norm after the embedding would discard a patch's amplitude, which is its
            # temperature or brightness. Beside a large constant, it is nearly linear.
            nn.init.normal_(self.patch_embed.proj.bias, std=_OPEN_EMBEDDING_BIAS)  # type: ignore[arg-type]
        nn.init.normal_(self.mask_token, std=0.02)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif isinstance(module, SwinBlock):
                nn.init.normal_(module.attn.qkv_weight, std=0.02)
                # In the paper each block starts as the identity, and its weights get no gradient.
                for norm in (module.norm1, module.norm2):
                    nn.init.constant_(norm.weight, _OPEN_BRANCH_GAIN * (kind == "open"))

    def forward(
        self, x: Tensor, mask: Tensor | None = None, draws: Tensor | None = None
    ) -> list[Tensor]:
        """Three stages' tokens before merging, then (B, 16, out_width) after the final norm.

        x: (B, channels, 128, 128).
        mask: (B, 16, 16), True where hidden.
        draws: (B, 2 · blocks) in [0, 1), which decide drop path. Without them nothing is dropped.
        """
        tokens = self.patch_embed(x)
        if mask is not None:
            hidden = mask.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2)
            tokens = torch.where(hidden.flatten(1)[:, :, None], self.mask_token, tokens)
        by_stage: tuple[Tensor | None, ...] = (None,) * len(self.layers)
        if draws is not None:
            kept = draws.T.unflatten(0, (-1, 2)) >= self.drop_rates
            by_stage = (kept / (1 - self.drop_rates))[..., None, None].split(self.depths)
        stages = []
        for stage, gates in zip(self.layers, by_stage, strict=True):
            unmerged, tokens = stage(tokens, gates)
            stages.append(unmerged)
        return [*stages[:-1], self.norm(tokens)]
