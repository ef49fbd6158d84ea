"""Raw files to stores. Each function creates a store, or adds what an existing one lacks."""

import os
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict, Unpack

from allsky.api.inspect import describe_store
from allsky.api.maps import flat_map_on
from allsky.api.progress import Progress, log, silently
from allsky.channels import MODIS, parse_names
from allsky.errors import UserError, listing, unknown
from allsky.files import Paths, absolute, as_list, location, require_absent
from allsky.prepare.fill import Plan, fill_store, is_settled
from allsky.prepare.sampling import MAX_CLUSTERS, with_sampling
from allsky.region import Region
from allsky.store.record import (
    SPLITS,
    Source,
    Split,
    StoreRecord,
    is_store,
    read_record,
    read_sources,
)

Out = str | os.PathLike[str]

# Ray takes some ten seconds to start, which this many sources, or bytes of scenes, win back.
_RAY_FROM_SOURCES, _RAY_FROM_BYTES = 200, 1 << 30


class Options(TypedDict, total=False):
    """What every kind of input takes."""

    split: Split | None
    """Put all the input in this split."""
    workers: int | None
    """Read in this many Ray tasks; 0 uses no Ray. By default, Ray is used for a large input."""
    progress: Progress


class ChipOptions(Options, total=False):
    """What imagers' files take too. Either one gives each chip its cluster."""

    chips: int | None
    """Draw about this many, evenly across quadrants and clusters."""
    clusters: int | None


def prepare_abi(
    inputs: Paths, out: Out, *, allow_missing: Iterable[str] = (), **options: Unpack[ChipOptions]
) -> dict[str, Any]:
    """Chip GOES ABI L1b files."""
    from allsky.prepare.abi import plan_abi
    from allsky.sources.abi_files import find_scans, require_channels

    scans = find_scans(inputs)
    require_channels(scans, allow_missing)
    return _prepare(plan_abi(scans), out, **options)


def prepare_modis(
    inputs: Paths,
    out: Out,
    *,
    allow_missing: Iterable[str] = (),
    bbox: str | Sequence[float] | None = None,
    swath: bool = False,
    composites: Out | None = None,
    **options: Unpack[ChipOptions],
) -> dict[str, Any]:
    """Chip daily composites of MODIS granules, which are kept if `composites` names a folder."""
    from allsky.prepare.modis import plan_modis
    from allsky.sources.modis_files import find_granules

    if swath and composites:
        raise UserError("--swath makes no composites. Leave out one of the two options.")
    store, folder = location(out), absolute(composites) if composites else None
    if folder and folder.is_relative_to(store):
        raise UserError("--composites takes a folder outside the store.")
    region, allowed = Region.parse(bbox), parse_names(allow_missing, MODIS)
    granules, (_, held) = find_granules(inputs), _existing(store)
    plan = plan_modis(granules, region, allowed, swath=swath, composites_folder=folder, held=held)
    finished = {source.id for source in held if is_settled(source)} & {s.id for s in plan.sources}
    if folder and (
        lacking := [day for day in sorted(finished) if not (folder / f"{day}.zarr").exists()]
    ):
        log.warning(
            "No composite is written of %s, which the store already holds.", listing(lacking)
        )
    return _prepare(plan, out, **options)


def prepare_scenes(
    inputs: Paths,
    out: Out,
    *,
    reader: str | None = None,
    channels: Iterable[str] = (),
    bands: Out | None = None,
    allow_missing: Iterable[str] = (),
    **options: Unpack[ChipOptions],
) -> dict[str, Any]:
    """Chip what a satpy reader reads or, without one, CF NetCDF. `bands` is a YAML file."""
    from allsky.prepare.scenes import SceneFiles, plan_scenes
    from allsky.sources.bands import read_declarations

    declarations = read_declarations(absolute(bands)) if bands else {}
    scenes: Sequence[SceneFiles]
    if reader is None or reader.lower() == "cf":
        from allsky.sources.cf_scenes import find_cf_scenes

        scenes = find_cf_scenes(inputs)
    else:
        from allsky.sources.satpy_scenes import find_satpy_scenes

        scenes = find_satpy_scenes(inputs, reader)
    names = [channels] if isinstance(channels, str) else channels
    return _prepare(plan_scenes(scenes, declarations, names, allow_missing), out, **options)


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
    held = read_record(location(out)).split_cuts if is_store(location(out)) else None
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

    plan = plan_frames(find_fields(inputs, variables), tile_px, *_existing(location(out)))
    return _prepare(plan, out, **options)


def _existing(store: Path) -> tuple[StoreRecord | None, list[Source]]:
    record = read_record(store) if is_store(store) else None
    return record, read_sources(store, record) if record else []


def _prepare(
    plan: Plan,
    out: Out,
    split: Split | None = None,
    workers: int | None = None,
    progress: Progress = silently,
    chips: int | None = None,
    clusters: int | None = None,
) -> dict[str, Any]:
    if split not in (None, *SPLITS):
        raise unknown("split", str(split), SPLITS)
    if not 1 <= (1 if clusters is None else clusters) <= MAX_CLUSTERS or (
        chips is not None and chips < 1
    ):
        raise UserError(f"--chips must be at least 1, and --clusters from 1 to {MAX_CLUSTERS}.")
    if workers is None:
        workers = (os.cpu_count() or 1) if _is_large(plan) else 0
    store = location(out)
    existing, _ = _existing(store)
    if existing is None:
        require_absent(store)
    with flat_map_on(workers) as flat_map:
        if chips or clusters:
            held = existing.sampler if existing else None
            rule = split or (existing and existing.split_rule) or plan.empty.split_rule
            plan = with_sampling(plan, chips, clusters, held, rule == "ground", flat_map, progress)
        added = fill_store(plan, store, split=split, flat_map=flat_map, on_progress=progress)
    description = describe_store(store)
    if unread := description["set_aside"]:
        log.warning(
            "Set aside, as they could not be read when their turn came: %s.", listing(unread)
        )
    return description | {"added": added}


def _is_large(plan: Plan) -> bool:
    if plan.scene_count:
        # Without Ray, the readers of scenes already keep two cores busy.
        if (os.cpu_count() or 1) <= 2 and not os.environ.get("RAY_ADDRESS"):
            return False
        files = (Path(file) for source in plan.sources for file in source.files)
        if (
            plan.scene_count > 2
            and sum(file.stat().st_size for file in files if file.exists()) >= _RAY_FROM_BYTES
        ):
            return True
    return len(plan.sources) >= _RAY_FROM_SOURCES
