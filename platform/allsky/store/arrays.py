"""Fast access to a store's numeric arrays, through tensorstore."""

from functools import cached_property
from pathlib import Path

import numpy as np
import tensorstore as ts

from allsky.errors import UserError
from allsky.store.layout import TIME_DTYPE
from allsky.store.record import Split

_CACHE_BYTES = 32 << 20


def open_array(path: Path, *, cached: bool = False) -> ts.TensorStore:
    """Open one array. `cached` is for small ones whose chunks are read many times."""
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path)},
        # Otherwise a lost file would read as missing pixels.
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
        "recheck_cached_data": "open" if cached else True,
        "context": {"cache_pool": {"total_bytes_limit": _CACHE_BYTES if cached else 0}},
    }
    return ts.open(spec).result()


class StoreReader:
    """Reads samples in any order, as they are stored. It can be sent to another process."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __getstate__(self) -> dict[str, Path]:
        return {"path": self.path}

    @cached_property
    def _arrays(self) -> dict[str, ts.TensorStore]:
        return {}

    def rows(self, split: Split, index: np.ndarray) -> np.ndarray:
        """The rows of the store that hold a split's samples number `index`."""
        return self.read(f"index/{split}", index)

    def read(self, name: str, rows: np.ndarray | slice | tuple) -> np.ndarray:
        """Some rows of a variable, or whatever a tuple of index arrays picks from it."""
        try:
            if name not in self._arrays:
                array = open_array(self.path / name)
                self._arrays[name] = (
                    open_array(self.path / name, cached=True) if array.rank <= 2 else array
                )
            values = self._arrays[name][rows].read().result()
        except (ValueError, IndexError) as error:
            reason = str(error).split(" [")[0]
            raise UserError(
                f"The store {self.path} is damaged. Restore it, or prepare it again. ({reason})"
            ) from None
        return values.view(TIME_DTYPE) if name.endswith("time") and values.ndim == 1 else values
