"""Checking an HDF4 file for the damage that its library misses, or crashes on.

The library never verifies the checksums of compressed arrays, and gives plausible numbers from a
broken one. The checks run in another process, whose death is taken as a verdict too.
"""

import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib
from loky import BrokenProcessPool, get_reusable_executor
from pyhdf.SD import SD

from allsky.errors import UnreadableFile

_FIRST_BLOCK_AT, _COMPRESSED_TAG = 4, 40
_PIECE_BYTES = 1 << 18


def walk_headers(path: Path) -> None:
    """Open and close the file, and each of its arrays."""
    file = SD(str(path))
    file.attributes()
    for name in file.datasets():
        file.select(name).attributes()
    file.end()


def inflate_arrays(path: Path) -> None:
    """Inflating a zlib stream to its end verifies its checksum."""
    with path.open("rb") as file:
        for start, length in list(_compressed_elements(file)):
            stream = isal_zlib.decompressobj()
            file.seek(start)
            if file.peek(1)[:1] != b"\x78":  # another codec, which has no checksum
                continue
            try:
                for done in range(0, length, _PIECE_BYTES):
                    stream.decompress(file.read(min(_PIECE_BYTES, length - done)))
                intact = stream.eof
            except Exception:  # isal_zlib.error, which its type stubs mistake for a value
                intact = False
            if not intact:
                raise ValueError("a compressed array fails its checksum")


def _compressed_elements(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The offset and length of each, from the file's chain of descriptor blocks."""
    block_at, visited = _FIRST_BLOCK_AT, set()
    while block_at and block_at not in visited:
        visited.add(block_at)
        file.seek(block_at)
        count, block_at = struct.unpack(">HI", file.read(6))
        for tag, _, start, length in struct.iter_unpack(">HHii", file.read(12 * count)):
            if tag == _COMPRESSED_TAG and length > 0:
                yield start, length


def _hush() -> None:
    """A crash is reported by the file's name, without the C library's last words."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


@lru_cache(maxsize=2048)
def _passed(check: Callable[[Path], None], path: Path, modified_ns: int) -> list[bool]:
    """Empty until the check has passed."""
    return []


@contextmanager
def checking(check: Callable[[Path], None], path: Path) -> Iterator[None]:
    """Run a check while the block runs, unless this process has seen the file pass it."""
    if passed := _passed(check, path, path.lstat().st_mtime_ns):
        yield
        return
    verdict = get_reusable_executor(max_workers=1, timeout=60, initializer=_hush).submit(
        check, path
    )
    yield
    try:
        verdict.result()
    except Exception as error:  # whatever a check raises, the file did not pass it
        crashed = isinstance(error, BrokenProcessPool)
        raise UnreadableFile(path, "it crashes HDF4" if crashed else str(error)[:100]) from None
    passed.append(True)
