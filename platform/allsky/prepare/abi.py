"""Cutting ABI scans into chips."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from allsky.channels import ABI
from allsky.prepare.chips import Block, usable
from allsky.sources.abi_files import Scan
from allsky.store.layout import TIME_DTYPE
from allsky.store.packing import CHIP_PX, pack

# Close to two of the reader's chunks, and 270 MB of a full disk.
_STRIP_PX = 7 * CHIP_PX


@dataclass(frozen=True)
class AbiChips:
    """A scan as a source of chips.

    Chips are the blocks of the full-disk grid, wherever the sector lies, so a chip shows the same
    ground in every scan.
    """

    scan: Scan

    @property
    def id(self) -> str:
        return self.scan.id

    @property
    def files(self) -> list[Path]:
        return sorted(self.scan.files.values())

    @property
    def missing_channels(self) -> tuple[str, ...]:
        return self.scan.missing_channels

    @property
    def time(self) -> datetime:
        return self.scan.time

    def blocks(self) -> Iterator[Block]:
        """One block per row of chips."""
        from allsky.sources.abi import AbiReader  # satpy takes seconds, and only readers need it

        reader = AbiReader(self.scan)
        lefts = np.arange(-reader.first_column % CHIP_PX, reader.width - CHIP_PX + 1, CHIP_PX)
        tops = np.arange(-reader.first_row % CHIP_PX, reader.height - CHIP_PX + 1, CHIP_PX)
        if not len(lefts):
            return
        for first in range(0, len(tops), _STRIP_PX // CHIP_PX):
            strip_tops = tops[first : first + _STRIP_PX // CHIP_PX]
            shape = (len(strip_tops), len(lefts), len(ABI), CHIP_PX, CHIP_PX)
            strip = np.empty(shape, np.uint16)
            for place, name in enumerate(ABI):
                rows = reader.read(name, strip_tops[0], strip_tops[-1] + CHIP_PX)
                packed = pack(rows[:, lefts[0] : lefts[-1] + CHIP_PX])
                strip[:, :, place] = packed.reshape(shape[0], CHIP_PX, -1, CHIP_PX).swapaxes(1, 2)
            for top, chips in zip(strip_tops, strip, strict=True):
                row, centre = np.full_like(lefts, top), (CHIP_PX - 1) / 2
                samples = reader.locate(row + centre, lefts + centre) | {
                    "chips": chips,
                    "time": np.full(len(lefts), self.time, TIME_DTYPE),
                    "grid_lon": np.full(len(lefts), reader.grid_lon),
                    "grid_row": row + reader.first_row,
                    "grid_column": lefts + reader.first_column,
                }
                block = usable(samples, len(self.missing_channels))
                yield replace(block, synthetic=reader.synthetic)
