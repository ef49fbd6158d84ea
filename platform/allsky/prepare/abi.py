"""Cutting ABI scans into chips."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from allsky.channels import ABI
from allsky.prepare.chips import usable
from allsky.prepare.fill import Block, Plan
from allsky.sources.abi_files import Scan
from allsky.store import splits
from allsky.store.layout import TIME_DTYPE
from allsky.store.packing import CHIP_PX, pack
from allsky.store.record import StoreRecord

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
                    "time": np.full(len(lefts), self.scan.time, TIME_DTYPE),
                    "grid": np.full(len(lefts), round(reader.grid_lon % 360 * 10)),
                    "block_row": (row + reader.first_row) // CHIP_PX,
                    "block_column": (lefts + reader.first_column) // CHIP_PX,
                }
                yield usable(samples, self.scan.missing_channels, reader.synthetic)


def plan_abi(scans: list[Scan]) -> Plan:
    """Split by date if there are enough dates, and otherwise by ground."""
    by_date = splits.has_enough_days(np.array([scan.time for scan in scans], TIME_DTYPE))
    record = StoreRecord(kind="chips", channels=ABI, split_rule="date" if by_date else "ground")
    return Plan([AbiChips(scan) for scan in scans], record)
