"""ABI scans as sources of chips."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from allsky.channels import ABI
from allsky.prepare.chips import cut, split_rule
from allsky.prepare.fill import Block, OnePart, Plan
from allsky.sources.abi_files import Scan
from allsky.store.record import StoreRecord


@dataclass(frozen=True)
class AbiChips(OnePart):
    scan: Scan

    @property
    def id(self) -> str:
        return self.scan.id

    @property
    def files(self) -> list[Path]:
        return sorted(self.scan.files.values())

    def blocks(self) -> Iterator[Block]:
        from allsky.sources.abi import AbiReader  # only readers need its libraries

        with closing(AbiReader(self.scan)) as reader:
            yield from cut(reader)


def plan_abi(scans: list[Scan]) -> Plan:
    rule = split_rule([scan.time for scan in scans])
    record = StoreRecord(kind="chips", channels=ABI, split_rule=rule)
    return Plan([AbiChips(scan) for scan in scans], record, scene_count=len(scans))
