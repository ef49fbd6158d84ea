"""Reading a deflated NetCDF-4 image from top to bottom, through ISA-L.

Inflating is most of the cost of a scan, and ISA-L does it several times as fast as HDF5's zlib.
"""

from pathlib import Path

import h5py
import numpy as np
from isal import isal_zlib


def is_deflated(filters: dict | None) -> bool:
    """Whether a NetCDF variable has no filter but zlib, and perhaps the byte shuffle."""
    used = {name for name, on in (filters or {}).items() if on} - {"shuffle", "complevel"}
    return used == {"zlib"}


class DeflatedRows:
    """Holds one row of chunks, so that each is inflated once however few rows are read."""

    def __init__(self, path: Path, name: str) -> None:
        self.file = h5py.File(path, "r", locking=False)
        self.image = self.file[name]
        self.strip = np.empty((self.image.chunks[0], self.image.shape[1]), self.image.dtype)
        self._strip_top = -1

    def __getitem__(self, rows: slice) -> np.ndarray:
        top, bottom, _ = rows.indices(len(self.image))
        result = np.empty((bottom - top, self.strip.shape[1]), self.strip.dtype.newbyteorder("="))
        for strip_top in range(top - top % len(self.strip), bottom, len(self.strip)):
            if strip_top != self._strip_top:
                self._inflate(strip_top)
            low, high = max(top, strip_top), min(bottom, strip_top + len(self.strip))
            result[low - top : high - top] = self.strip[low - strip_top : high - strip_top]
        return result

    def _inflate(self, top: int) -> None:
        (height, width), self._strip_top = self.image.chunks, -1
        dtype, shuffled, chunks = self.strip.dtype, self.image.shuffle, self.image.id
        for left in range(0, self.strip.shape[1], width):
            target = self.strip[:, left : left + width]
            try:
                skipped_filters, stored = chunks.read_direct_chunk((top, left))
            except RuntimeError:  # a chunk that was never written
                skipped_filters = 1
            if skipped_filters:
                whole = self.image[top : top + height, left : left + width]
                target[: len(whole)] = whole
                continue
            content = np.frombuffer(isal_zlib.decompress(stored), np.uint8)
            if shuffled:
                content = np.stack(list(content.reshape(dtype.itemsize, -1)), axis=1)
            target[:] = content.view(dtype).reshape(height, width)[:, : target.shape[1]]
        self._strip_top = top
