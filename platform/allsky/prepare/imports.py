"""Importing chips that were cut elsewhere."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from allsky.channels import MODIS
from allsky.prepare.chips import usable
from allsky.prepare.fill import Block, OnePart, Plan
from allsky.sources.chip_files import read_chips
from allsky.store.packing import pack
from allsky.store.record import StoreRecord


@dataclass(frozen=True)
class ImportedChips(OnePart):
    """An array or a tar as a source of chips. These carry no time or place."""

    file: Path

    @cached_property
    def id(self) -> str:
        """By content: shards in different folders share names, and copies do not."""
        with self.file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:32]

    @property
    def files(self) -> list[Path]:
        return [self.file]

    def blocks(self) -> Iterator[Block]:
        for chips in read_chips(self.file):
            yield usable({"chips": pack(chips)})


def plan_imports(files: list[Path]) -> Plan:
    return Plan([ImportedChips(file) for file in files], StoreRecord(kind="chips", channels=MODIS))
