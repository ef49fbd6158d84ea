"""SwinV2's attention within windows: scaled cosine logits and a continuous position bias."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WINDOW = 8
_CROSS_REGION_BIAS = -100.0


def window_order(grid: int, window: int, shift: int) -> Tensor:
    """The row-major tokens of a grid, listed window by window after a roll by −`shift`."""
    tokens = torch.arange(grid * grid).view(grid, grid).roll((-shift, -shift), (0, 1))
    return tokens.view(grid // window, window, -1, window).transpose(1, 2).flatten()


def region_bias(grid: int, window: int, shift: int) -> Tensor:
    """(windows, tokens, tokens): parts tokens that only the roll has made neighbours."""
    tokens = window_order(grid, window, shift).view(-1, window * window)
    region = 2 * (tokens // grid < shift) + (tokens % grid < shift)
    return (region[:, :, None] != region[:, None, :]) * _CROSS_REGION_BIAS


def offset_table(window: int) -> Tensor:
    """((2·window − 1)², 2): every (row, column) offset within a window, log-spaced."""
    offsets = torch.arange(1 - window, window) * (8 / (window - 1))
    spaced = offsets.sign() * torch.log2(1 + offsets.abs()) / 3
    return torch.stack(torch.meshgrid(spaced, spaced, indexing="ij"), dim=-1).view(-1, 2)


def offset_index(window: int) -> Tensor:
    """(tokens, tokens): the row of `offset_table` for each query and key."""
    tokens = torch.arange(window * window)
    place = tokens // window * (2 * window - 1) + tokens % window
    return place[:, None] - place[None, :] + 2 * window * (window - 1)


class PositionBias(nn.Module):
    """All that is added to the logits. It does not depend on the input, so a batch shares it."""

    table: Tensor
    index: Tensor
    regions: Tensor | None

    def __init__(self, heads: int, grid: int, window: int, shift: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, heads, bias=False))
        # Built on the CPU even under the meta device, since no file holds them.
        with torch.device("cpu"):
            regions = region_bias(grid, window, shift) if shift else None
            self.register_buffer("table", offset_table(window), persistent=False)
            self.register_buffer("index", offset_index(window), persistent=False)
            self.register_buffer("regions", regions, persistent=False)

    def forward(self) -> Tensor:
        """(heads, tokens, tokens), or (windows · heads, tokens, tokens) for shifted windows."""
        by_offset = 16 * torch.sigmoid(self.mlp(self.table).float()).T
        bias = by_offset.index_select(1, self.index.flatten()).unflatten(1, self.index.shape)
        return bias if self.regions is None else (self.regions[:, None] + bias).flatten(0, 1)


class WindowAttention(nn.Module):
    """Attention over tokens that are listed window by window."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.logit_scale = nn.Parameter(torch.full((heads, 1, 1), math.log(10)))
        self.qkv_weight = nn.Parameter(torch.empty(3 * width, width))
        self.q_bias = nn.Parameter(torch.zeros(width))
        self.v_bias = nn.Parameter(torch.zeros(width))
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """x: (B, tokens, width); bias: from `PositionBias`."""
        planes, tokens, _ = bias.shape
        head_width = x.shape[-1] // self.heads
        qkv_bias = torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        qkv = F.linear(x, self.qkv_weight, qkv_bias).view(-1, tokens, 3, self.heads, head_width)
        q, k, v = qkv.unbind(2)
        temperature = self.logit_scale.clamp(max=math.log(100)).exp().view(-1, 1)
        q, k = q * (temperature / _length(q)), k * (1 / _length(k))
        # Windows with biases of their own count as further heads. The fused kernels can then
        # broadcast the bias over the batch, and nothing of size batch × tokens² is built for it.
        q, k, v = (t.transpose(1, 2).reshape(-1, planes, tokens, head_width) for t in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, bias[None], scale=1.0)
        mixed = mixed.reshape(-1, self.heads, tokens, head_width).transpose(1, 2)
        return self.proj(mixed.reshape(x.shape))


def _length(vectors: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=torch.float32)
    return length.clamp(min=1e-12)
