"""Raw files to stores."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from allsky.api.inspect import describe_store
from allsky.api.progress import Progress, silently
from allsky.channels import ABI, MODIS
from allsky.errors import unknown
from allsky.files import Paths, absolute
from allsky.prepare.abi import AbiChips
from allsky.prepare.chips import ChipSource, FlatMap, serial_map, write_chips
from allsky.prepare.imports import ImportedChips
from allsky.sources.abi_files import find_scans, require_channels
from allsky.sources.chip_files import find_chip_files
from allsky.store.record import SPLITS, Split


def prepare_abi(
    inputs: Paths,
    out: str | os.PathLike[str],
    *,
    allow_missing: Iterable[str] = (),
    split: Split | None = None,
    workers: int = 0,
    progress: Progress = silently,
) -> dict[str, Any]:
    """Chip ABI L1b files into a new store, or add those that an existing one lacks."""
    scans = find_scans(inputs)
    require_channels(scans, allow_missing)
    return _prepare([AbiChips(scan) for scan in scans], ABI, out, split, workers, progress)


def prepare_chips(
    inputs: Paths,
    out: str | os.PathLike[str],
    *,
    split: Split | None = None,
    workers: int = 0,
    progress: Progress = silently,
) -> dict[str, Any]:
    """Import the SatVision authors' `.npy` arrays and WebDataset tars of MODIS chips."""
    sources = [ImportedChips(file) for file in find_chip_files(inputs)]
    return _prepare(sources, MODIS, out, split, workers, progress)


def _prepare(
    sources: Sequence[ChipSource],
    channels: tuple[str, ...],
    out: str | os.PathLike[str],
    split: Split | None,
    workers: int,
    progress: Progress,
) -> dict[str, Any]:
    if split not in (None, *SPLITS):
        raise unknown("split", str(split), SPLITS)
    store = absolute(out)
    with _flat_map(workers) as flat_map:
        added = write_chips(
            sources, channels, store, split=split, flat_map=flat_map, on_progress=progress
        )
    return describe_store(store) | {"added": added}


@contextmanager
def _flat_map(workers: int) -> Iterator[FlatMap]:
    if not workers:
        yield serial_map
        return
    from allsky.cluster.session import ray_session

    with ray_session():
        from allsky.cluster.data import flat_map

        yield partial(flat_map, workers=workers)
