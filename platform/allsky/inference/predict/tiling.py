"""Overlapping tiles along one axis of an image, and putting their outputs together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Rows = Callable[[int, int], np.ndarray]
"""From a top and a bottom row to float32 (plane, y, x), with NaN for what is missing."""

# Some libraries take as long over a few rows as over many.
_LEAST_READ_PIXELS = 1 << 20


@dataclass(frozen=True)
class Tiling:
    """A tile of `tile_px` gives `out_px` outputs. One of the two divides the other.

    The last tile is moved back to end with the image, so that only the rest of an output cell, or
    an image smaller than a tile, is ever padded.
    """

    length_px: int
    tile_px: int
    out_px: int
    overlap: float
    """The share of a tile that the next one repeats, rounded down to whole output cells."""

    @property
    def _cell_px(self) -> int:
        return max(1, self.tile_px // self.out_px)

    @property
    def _overlap_px(self) -> int:
        return int(self.overlap * self.tile_px / self._cell_px) * self._cell_px

    @property
    def padded_px(self) -> int:
        return max(self.tile_px, -(-self.length_px // self._cell_px) * self._cell_px)

    @property
    def out_length(self) -> int:
        return -(-self.length_px * self.out_px // self.tile_px)

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def starts(self) -> list[int]:
        last = self.padded_px - self.tile_px
        return [*range(0, last, self.tile_px - self._overlap_px), last]

    def to_output(self, px: int) -> int:
        return px * self.out_px // self.tile_px

    def covered(self, tile: int) -> slice:
        """The outputs that a tile has a share in."""
        start = self.to_output(self.starts[tile])
        return slice(start, start + self.out_px)

    def finished(self, tile: int) -> slice:
        """Those of them that no later tile has a share in."""
        stop = self.covered(tile + 1).start if tile + 1 < len(self) else self.out_length
        return slice(self.covered(tile).start, stop)

    @cached_property
    def centres(self) -> np.ndarray:
        """Where each output lies, in the image's pixel coordinates."""
        return (np.arange(self.out_length) + 0.5) * self.tile_px / self.out_px - 0.5

    @cached_property
    def weights(self) -> np.ndarray:
        """(tile, output). They fade towards a tile's edges, and add up to 1 at every output."""
        from_edge = np.minimum(np.arange(self.out_px), np.arange(self.out_px)[::-1]) + 0.5
        ramp = (from_edge / max(1, self.to_output(self._overlap_px))).clip(max=1)
        window = np.sin(np.pi / 2 * ramp) ** 2
        total = np.zeros(self.to_output(self.padded_px))
        for tile in range(len(self)):
            total[self.covered(tile)] += window
        return np.array([window / total[self.covered(n)] for n in range(len(self))], np.float32)

    def gather_bits(self, bits: np.ndarray, axis: int) -> np.ndarray:
        """For each output, every bit that is set in a pixel under it."""
        if self.tile_px == self.out_px:
            return bits
        firsts = np.arange(self.to_output(bits.shape[axis])) * self.tile_px // self.out_px
        return np.bitwise_or.reduceat(bits, firsts, axis=axis)


def strips(read: Rows, down: Tiling, across: Tiling, rows: Sequence[int]) -> Iterator[np.ndarray]:
    """Consecutive rows of tiles. Each row of pixels is read once.

    Padding mirrors the image: a gap in its place would shift the whole tile's output.
    """
    held = np.empty((0, 0, 0), np.float32)
    first = end = down.starts[rows[0]]
    last = min(down.length_px, down.starts[rows[-1]] + down.tile_px)
    for top in (down.starts[row] for row in rows):
        if end < min(last, top + down.tile_px):
            bottom = min(
                last, max(top + down.tile_px, end + _LEAST_READ_PIXELS // across.length_px)
            )
            kept, fresh = held[:, top - first :], read(end, bottom)
            held = np.concatenate([kept, fresh], axis=1) if kept.size else fresh
            first, end = top, bottom
        strip = held[:, top - first : top - first + down.tile_px]
        below, beside = down.tile_px - strip.shape[1], across.padded_px - across.length_px
        yield (
            np.pad(strip, [(0, 0), (0, below), (0, beside)], "symmetric")
            if below or beside
            else strip
        )


def blend_across(
    across: Tiling, outputs: Iterable[tuple[int, np.ndarray]], shape: tuple[int, ...]
) -> np.ndarray:
    """Numbered tiles' outputs, each (*shape, out_px), side by side. One left out adds nothing."""
    row = np.zeros((*shape, across.to_output(across.padded_px)), np.float32)
    for tile, output in outputs:
        row[..., across.covered(tile)] += output * across.weights[tile]
    return row[..., : across.out_length]


class DownwardBlend:
    """Takes every row of tiles in turn, and holds only what the next one overlaps."""

    def __init__(self, down: Tiling) -> None:
        self.down = down
        self._unfinished: np.ndarray | None = None

    def add(self, tile: int, row: np.ndarray) -> np.ndarray:
        """The outputs of `down.finished(tile)`, given that row's (plane, out_px, x)."""
        total, finished = row * self.down.weights[tile][:, None], self.down.finished(tile)
        if self._unfinished is not None:
            total[:, : self._unfinished.shape[1]] += self._unfinished
        count = finished.stop - finished.start
        self._unfinished = total[:, count:].copy()  # or it would keep the whole row alive
        return total[:, :count]
