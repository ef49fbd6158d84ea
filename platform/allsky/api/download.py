"""Public archives to a folder that `prepare` reads. Each function fetches what it lacks."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, Unpack

from allsky.api.progress import Progress, silently
from allsky.channels import parse_names
from allsky.errors import UserError, listing
from allsky.files import absolute
from allsky.locks import exclusive
from allsky.region import Region
from allsky.sources.archives.period import Period, When
from allsky.sources.archives.remote import Listing, Opener
from allsky.sources.archives.transfer import Transfer, destination, free_bytes, missing_bytes

Out = str | os.PathLike[str]
Box = str | Sequence[float] | None

_MEGABYTE = 10**6


class Options(TypedDict, total=False):
    """What every archive takes."""

    dry_run: bool
    """Count the files and bytes, and write nothing."""
    workers: int
    """How many files are fetched at once."""
    progress: Progress
    """Called with megabytes."""


def download_modis(
    out: Out,
    *,
    start: When,
    end: When | None = None,
    products: Iterable[str] = (),
    bbox: Box = None,
    night: bool = False,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Fetch MODIS granules from NASA: MOD021KM, unless `products` names others."""
    period, region = Period.parse(start, end), Region.parse(bbox)
    from allsky.sources.archives.earthdata import Earthdata
    from allsky.sources.archives.granules import list_granules, parse_products

    found = list_granules(parse_products(products), period, region, night)
    return _download("MODIS", found, Earthdata().open, out, **options)


def download_goes(
    out: Out,
    *,
    satellite: int | str,
    start: When,
    end: When | None = None,
    product: str = "full-disk",
    channels: Iterable[str | int] = (),
    every_minutes: int | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Fetch ABI L1b scans from NOAA: SatVision's 14 channels, unless `channels` names others."""
    from allsky.sources.archives import goes
    from allsky.sources.archives.buckets import Bucket

    request = goes.GoesRequest(
        goes.parse_satellite(satellite),
        goes.parse_sectors(product),
        goes.parse_channels(channels),
        Period.parse(start, end),
        every_minutes,
    )
    bucket = Bucket(f"noaa-goes{request.satellite}")
    found = goes.list_goes(bucket, request)
    return _download(f"GOES-{request.satellite}", found, bucket.open, out, **options)


def download_sevir(
    out: Out,
    *,
    start: When | None = None,
    end: When | None = None,
    bbox: Box = None,
    channels: Iterable[str] = (),
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Fetch SEVIR's catalogue, and the image files that hold the events asked for."""
    from allsky.sources.archives.buckets import Bucket
    from allsky.sources.archives.sevir import list_sevir
    from allsky.sources.sevir import SENSORS

    period, region = Period.parse(start, end), Region.parse(bbox)
    sensors = parse_names(channels, list(SENSORS)) or SENSORS
    bucket = Bucket("sevir")
    found = list_sevir(bucket, period, region, sensors)
    return _download("SEVIR", found, bucket.open, out, **options)


def _download(
    archive: str,
    found: Listing,
    opener: Opener,
    out: Out,
    dry_run: bool = False,
    workers: int = 8,
    progress: Progress = silently,
) -> dict[str, Any]:
    folder, files = absolute(out), found.files
    room_bytes = free_bytes(folder)
    needed_bytes = sum(missing_bytes(file, folder) for file in files)
    summary = {
        "folder": str(folder),
        "dry_run": dry_run,
        "files": len(files),
        "total_bytes": sum(file.size_bytes for file in files),
        "files_of_unknown_size": sum(not (f.size_bytes or f.size_is_exact) for f in files) or None,
        "left_out": found.left_out,
    }
    if dry_run:
        return summary | {
            "missing_files": sum(not destination(file, folder).exists() for file in files),
            "missing_bytes": needed_bytes,
            "free_bytes": room_bytes,
        }
    if needed_bytes > room_bytes:
        raise UserError(
            f"The download needs {in_words(needed_bytes)}, and the disk of {folder} has "
            f"{in_words(room_bytes)} free. Ask for less, make room, or choose another --out."
        )

    transfer = Transfer(files, folder, opener)

    def show_progress() -> None:
        done_bytes = min(transfer.received_bytes, needed_bytes)
        note = f"{transfer.downloaded + transfer.already_complete}/{len(files)} files"
        progress(-(-done_bytes // _MEGABYTE), -(-needed_bytes // _MEGABYTE), note)

    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder / f".{archive}.lock", f"{archive} files to {folder}"):
        transfer.run(workers, show_progress)
    if transfer.failures:
        reasons = listing(f"{path} ({why})" for path, why in sorted(transfer.failures.items()))
        raise UserError(
            f"{len(transfer.failures)} of {len(files)} files failed: {reasons}. Whatever else was "
            f"asked for is in {folder}, and the same command tries only the failed ones again."
        )
    return summary | {
        "downloaded": transfer.downloaded,
        "already_complete": transfer.already_complete,
        "received_bytes": transfer.received_bytes,
    }


def in_words(size_bytes: int) -> str:
    """Such as 1.2 GB, in powers of 1,000."""
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if size_bytes >= 10**power:
            return f"{size_bytes / 10**power:.1f} {unit}"
    return f"{size_bytes} bytes"
