"""A checkpoint's files: safetensors, read by ranges so that no rank fetches more than it needs."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

from allsky.buckets import filesystem
from allsky.files import draft_for, flush_to_disk, publish

SUFFIX = ".safetensors"
_LENGTH_BYTES = 8
_FLOAT_BYTES = 4
_READ_BYTES = 64 << 20


@dataclass(frozen=True)
class Stretch:
    """Elements `start` to `start + count` of a flat tensor, and where a file has them."""

    tensor: str
    start: int
    count: int
    file: Path
    offset_bytes: int

    def within(self, start: int, stop: int) -> "Stretch":
        first, last = max(start, self.start), min(stop, self.start + self.count)
        offset_bytes = self.offset_bytes + _FLOAT_BYTES * (first - self.start)
        return Stretch(self.tensor, first, max(0, last - first), self.file, offset_bytes)

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + _FLOAT_BYTES * self.count


def write_shard(folder: Path, stem: str, tensors: dict[str, Tensor]) -> None:
    """The file appears whole, and its name ends in its checksum."""
    with draft_for(folder / stem) as draft:
        save_file(tensors, draft)
        flush_to_disk(draft)
        publish(draft, folder / f"{stem}-crc{_checksum(draft)}{SUFFIX}")


def _checksum(file: Path) -> str:
    crc = 0
    with file.open("rb") as content:
        while block := content.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def fault_in(file: Path) -> str | None:
    """What is wrong with a shard, if anything. Version 1 has no checksum, and shows only a cut."""
    if not file.exists():
        return f"{file.name} is missing"
    if checksum := file.stem.partition("-crc")[2]:
        return None if _checksum(file) == checksum else f"{file.name} is cut short or altered"
    try:
        whole = max(stretch.end_bytes for stretch in stretches_in(file)) == file.stat().st_size
    except (ValueError, MemoryError, OverflowError):
        whole = False
    return None if whole else f"{file.name} is cut short or altered"


def stretches_in(file: Path) -> Iterator[Stretch]:
    read = filesystem(file).cat_file
    data_start = _LENGTH_BYTES + int.from_bytes(
        read(str(file), start=0, end=_LENGTH_BYTES), "little"
    )
    for key, entry in json.loads(read(str(file), start=_LENGTH_BYTES, end=data_start)).items():
        tensor, _, start = key.rpartition("/")
        offset_bytes = data_start + entry["data_offsets"][0]
        yield Stretch(tensor, int(start), entry["shape"][0], file, offset_bytes)


def read_stretches(stretches: Sequence[Stretch]) -> list[np.ndarray]:
    """From a bucket, they are fetched side by side."""
    contents = filesystem(stretches[0].file).cat_ranges(
        [str(stretch.file) for stretch in stretches],
        [stretch.offset_bytes for stretch in stretches],
        [stretch.end_bytes for stretch in stretches],
    )
    for content in contents:
        if isinstance(content, Exception):
            raise content
    return [np.frombuffer(bytearray(content), np.float32) for content in contents]
