"""Importing chips and curtains that were collocated elsewhere."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from allsky.channels import ABI
from allsky.prepare.chips import usable
from allsky.prepare.fill import Block, Plan
from allsky.prepare.imports import ImportedChips
from allsky.sources.cloud_samples import orbit_number, read_sample
from allsky.sources.cloudsat import RADAR_AND_LIDAR
from allsky.store.packing import pack
from allsky.store.record import Labels, StoreRecord
from allsky.store.splits import orbit_blocks


class ImportedSample(ImportedChips):
    def blocks(self) -> Iterator[Block]:
        chip, curtain = read_sample(self.file)
        orbit = orbit_blocks(np.array([orbit_number(self.file) or -1]))
        yield usable({"chips": pack(chip[None]), "labels": curtain[None]} | orbit)


def plan_cloud_imports(files: list[Path]) -> Plan:
    """Neighbouring samples overlap by half, so they are split by orbit if their names give it."""
    record = StoreRecord(
        kind="chips",
        channels=ABI,
        labels=Labels.cloud_curtains(f"{RADAR_AND_LIDAR}, as the SatVision authors' samples"),
        split_rule="orbit" if all(map(orbit_number, files)) else None,
    )
    return Plan([ImportedSample(file) for file in files], record)
