"""Raw files to stores. Each function creates a store, or adds what an existing one lacks."""

import os
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, TypedDict, Unpack

from allsky.api.inspect import describe_store
from allsky.api.maps import flat_map_on
from allsky.api.progress import Progress, silently
from allsky.channels import parse_names
from allsky.errors import UserError, unknown
from allsky.files import Paths, absolute, as_list
from allsky.prepare.fill import Plan, fill_store
from allsky.store.record import SPLITS, Split, is_store, read_record, read_sources

Out = str | os.PathLike[str]

# Ray takes some ten seconds to start, which this many sources win back.
_RAY_FROM_SOURCES = 200


class Options(TypedDict, total=False):
    """What every kind of input takes."""

    split: Split | None
    """Put all the input in this split."""
    workers: int | None
    """Read in this many Ray tasks; 0 uses no Ray. By default, Ray is used for a large input."""
    progress: Progress


def prepare_abi(
    inputs: Paths, out: Out, *, allow_missing: Iterable[str] = (), **options: Unpack[Options]
) -> dict[str, Any]:
    """Chip GOES ABI L1b files."""
    from allsky.prepare.abi import plan_abi
    from allsky.sources.abi_files import find_scans, require_channels

    scans = find_scans(inputs)
    require_channels(scans, allow_missing)
    return _prepare(plan_abi(scans), out, **options)


def prepare_chips(inputs: Paths, out: Out, **options: Unpack[Options]) -> dict[str, Any]:
    """Import the SatVision authors' `.npy` arrays and WebDataset tars of MODIS chips."""
    from allsky.prepare.imports import plan_imports
    from allsky.sources.chip_files import find_chip_files

    return _prepare(plan_imports(find_chip_files(inputs)), out, **options)


def prepare_sevir(
    inputs: Paths,
    out: Out,
    *,
    channels: Iterable[str] = (),
    cuts: tuple[datetime, datetime] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Read SEVIR's catalogue and files, from disk or S3. `cuts` begin validation and test."""
    from allsky.prepare.sevir import plan_sevir
    from allsky.sources.sevir import SENSORS, open_archive

    if cuts and cuts[0] > cuts[1]:
        raise UserError("--cuts takes the start of validation first, and then that of test.")
    held = read_record(absolute(out)).split_cuts if is_store(absolute(out)) else None
    if cuts and held and cuts != held:
        raise UserError(f"{out} is cut at {held[0]} and {held[1]}, for good. Choose another --out.")
    wanted = parse_names(channels, list(SENSORS)) or SENSORS
    archive = open_archive([str(entry) for entry in as_list(inputs)])
    return _prepare(plan_sevir(archive, [s for s in SENSORS if s in wanted], cuts), out, **options)


def prepare_frames(
    inputs: Paths,
    out: Out,
    *,
    variables: Sequence[str] = (),
    tile_px: int = 64,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Tile a user's own CF NetCDF, in one file or many, into events."""
    from allsky.prepare.frames import plan_frames
    from allsky.sources.netcdf_frames import find_fields

    store = absolute(out)
    existing = read_record(store) if is_store(store) else None
    held = read_sources(store, existing) if existing else []
    plan = plan_frames(find_fields(inputs, variables), tile_px, existing, held)
    return _prepare(plan, out, **options)


def _prepare(
    plan: Plan,
    out: Out,
    split: Split | None = None,
    workers: int | None = None,
    progress: Progress = silently,
) -> dict[str, Any]:
    if split not in (None, *SPLITS):
        raise unknown("split", str(split), SPLITS)
    if workers is None:
        workers = (os.cpu_count() or 1) if len(plan.sources) >= _RAY_FROM_SOURCES else 0
    store = absolute(out)
    with flat_map_on(workers) as flat_map:
        added = fill_store(plan, store, split=split, flat_map=flat_map, on_progress=progress)
    return describe_store(store) | {"added": added}
