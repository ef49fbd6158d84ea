"""Turning the schedule into batches of stored integers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from allsky.schedule import Batch, Rows, fixed_rows, training_rows
from allsky.store.arrays import StoreReader
from allsky.store.record import Split


class Feed(Protocol):
    """The data of a run. It is small, needs no PyTorch, and can be sent to another process."""

    @property
    def training_samples(self) -> int:
        """The length of an epoch."""

    def training(self, step: int, rank: int, ranks: int) -> list[Batch]:
        """One rank's share of a step. Every rank gets batches of the same kinds and sizes."""

    def validation(self, samples: int, rank: int, ranks: int) -> Iterator[Batch]:
        """One rank's share of the first `samples` of the validation order."""


@dataclass(frozen=True)
class ChipFeed:
    """Batches of `chips` (sample, channel, y, x)."""

    reader: StoreReader
    counts: dict[Split, int]
    """The size of each split when the run began; the store may have grown since."""
    channel_places: tuple[int, ...]
    seed: int = 0
    batch_size: int = 32

    @property
    def training_samples(self) -> int:
        return self.counts["train"]

    def training(self, step: int, rank: int, ranks: int) -> list[Batch]:
        rows = training_rows(self.seed, step, self.batch_size, self.counts["train"])
        return [self.read("train", rows.share(rank, ranks))]

    def validation(self, samples: int, rank: int, ranks: int) -> Iterator[Batch]:
        for rows in self.fixed("val", samples, ranks):
            yield self.read("val", rows.share(rank, ranks))

    def fixed(self, split: Split, samples: int | None, ranks: int = 1) -> Iterator[Rows]:
        """The first `samples` of a split in the scoring order, up to 32 per rank at a time."""
        size = self.counts[split]
        stop, stride = min(size, samples or size), 32 * ranks
        for start in range(0, stop, stride):
            yield fixed_rows(start, min(stop, start + stride), size)

    def read(self, split: Split, rows: Rows, coordinates: tuple[str, ...] = ()) -> Batch:
        """The batch for some rows of a split."""
        stored = self.reader.rows(split, rows.index)
        chips = self.reader.read("chips", stored)
        if self.channel_places != tuple(range(chips.shape[1])):
            chips = np.take(chips, self.channel_places, axis=1)
        return rows.batch(
            chips=chips, **{name: self.reader.read(name, stored) for name in coordinates}
        )
