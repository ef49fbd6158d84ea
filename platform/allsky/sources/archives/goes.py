"""Which files of NOAA's GOES buckets a request means."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from allsky.channels import ABI
from allsky.errors import UserError, listing, unknown
from allsky.sources.abi_files import FILE_NAME, start_time
from allsky.sources.archives.buckets import Bucket
from allsky.sources.archives.period import Period
from allsky.sources.archives.remote import Listing, RemoteFile, require_within_limit

SECTORS = {
    "full-disk": ("F",),
    "conus": ("C",),
    "mesoscale": ("M1", "M2"),
    "m1": ("M1",),
    "m2": ("M2",),
}
_SECTOR_ALIASES = {"f": "full-disk", "c": "conus", "m": "mesoscale", "meso": "mesoscale"}
_CADENCE_MINUTES = {"F": 10, "C": 5, "M": 1}
_LAUNCH_YEARS = {"16": 2016, "17": 2018, "18": 2022, "19": 2024}
_LISTING_THREADS = 8
_HOUR = timedelta(hours=1)


def parse_satellite(satellite: int | str) -> str:
    """The number in 16, G16 or GOES-16."""
    number = re.sub(r"^g(oes)?[-_ ]?", "", str(satellite).strip().lower())
    if number not in _LAUNCH_YEARS:
        raise UserError(f"--satellite takes one of {listing(_LAUNCH_YEARS)}, not '{satellite}'.")
    return number


def parse_sectors(product: str) -> tuple[str, ...]:
    """From a sector's name, or NOAA's for the product, such as ABI-L1b-RadF."""
    word = re.sub(r"^(abi-l1b-)?rad", "", re.sub("[_ ]", "-", product.strip().lower()))
    if (name := _SECTOR_ALIASES.get(word, word)) not in SECTORS:
        raise unknown("GOES L1b product", product, SECTORS)
    return SECTORS[name]


def parse_channels(words: Iterable[str | int] | str) -> frozenset[int]:
    """From 13, C13, abi_c13 or `all`. None at all means SatVision's."""
    text = words if isinstance(words, str) else ",".join(map(str, words))
    numbers: set[int] = set()
    for word in text.lower().replace(",", " ").split() or ABI:
        if word == "all":
            numbers.update(range(1, 17))
        elif match := re.fullmatch(r"(?:abi_)?c?(0?[1-9]|1[0-6])", word):
            numbers.add(int(match[1]))
        else:
            raise UserError(f"ABI has no channel '{word}'. Give 1 to 16, like 2,13, or all.")
    return frozenset(numbers)


@dataclass(frozen=True)
class GoesRequest:
    satellite: str
    sectors: tuple[str, ...]
    channels: frozenset[int]
    period: Period
    every_minutes: int | None = None
    """Keep each sector's first whole scan in each such slot, counted from the period's start."""


def list_goes(bucket: Bucket, request: GoesRequest) -> Listing:
    """The scans that start in the period and have every channel that is asked for."""
    if request.every_minutes is not None and not 1 <= request.every_minutes <= 366 * 24 * 60:
        raise UserError("--every takes minutes, from 1 to those of a year.")
    windows = _windows(request)
    pool = ThreadPoolExecutor(_LISTING_THREADS)
    try:
        parts = list(pool.map(lambda window: _list_window(bucket, request, window), windows))
    finally:
        pool.shutdown(cancel_futures=True)
    files = [file for found, _ in parts for file in found]
    incomplete = sum(count for _, count in parts)
    where = f"s3://{bucket.name}/{_product(request)}"
    if not files and incomplete:
        raise UserError(
            f"Each of the {incomplete} scans in {where} {request.period} lacks some of the "
            f"channels {listing(sorted(request.channels), most=16)}. Ask for fewer with --channels."
        )
    if not files:
        raise UserError(
            f"No scan in {where} starts {request.period}. Widen the period, or choose the "
            "--satellite that was in service then."
        )
    return Listing(files, {"scans that lack a channel": incomplete} if incomplete else {})


def _product(request: GoesRequest) -> str:
    return f"ABI-L1b-Rad{request.sectors[0][0]}"


def _windows(request: GoesRequest) -> list[Period]:
    """The period in pieces that can be listed apart: whole slots, of an hour or more together."""
    start, stop = request.period
    launch_year, now = _LAUNCH_YEARS[request.satellite], datetime.now(UTC).replace(tzinfo=None)
    if stop <= datetime(launch_year, 1, 1) or start > now:
        raise UserError(
            f"GOES-{request.satellite} has no scans {request.period}: it was launched in "
            f"{launch_year}, and it is now {now:%Y-%m-%d %H:%M} UTC."
        )
    first, stop = max(start, datetime(launch_year, 1, 1)), min(stop, now)
    every_minutes = request.every_minutes or 1
    spacing = timedelta(minutes=max(every_minutes, _CADENCE_MINUTES[request.sectors[0][0]]))
    require_within_limit((stop - first) / spacing * len(request.sectors) * len(request.channels))
    length = timedelta(minutes=math.ceil(60 / every_minutes) * every_minutes)
    return [
        Period(start + number * length, min(start + (number + 1) * length, stop))
        for number in range((first - start) // length, math.ceil((stop - start) / length))
    ]


def _list_window(
    bucket: Bucket, request: GoesRequest, window: Period
) -> tuple[list[RemoteFile], int]:
    """The files, and how many scans were passed over because they lack a channel."""
    slot_length = timedelta(minutes=request.every_minutes or 0, seconds=not request.every_minutes)
    slots = math.ceil((window.stop - window.start) / slot_length) * len(request.sectors)
    chosen: dict[tuple[int, str], list[RemoteFile]] = {}
    incomplete = 0
    hour = window.start.replace(minute=0, second=0, microsecond=0)
    while hour < window.stop and len(chosen) < slots:
        listed = bucket.files_below(f"{_product(request)}/{hour:%Y/%j/%H}")
        for (time, sector), by_channel in sorted(_scans(listed).items()):
            slot = (time - window.start) // slot_length, sector
            if sector in request.sectors and window.start <= time < window.stop:
                if slot in chosen:
                    continue
                if request.channels <= by_channel.keys():
                    chosen[slot] = [by_channel[number] for number in sorted(request.channels)]
                else:
                    incomplete += 1
        hour += _HOUR
    return [file for scan in chosen.values() for file in scan], incomplete


def _scans(files: list[RemoteFile]) -> dict[tuple[datetime, str], dict[int, RemoteFile]]:
    """By start and sector, then by channel. Of two versions of a file, the later wins."""
    named = [
        (match, file)
        for file in files
        if (match := FILE_NAME.fullmatch(file.path.rpartition("/")[2]))
    ]
    scans: dict[tuple[datetime, str], dict[int, RemoteFile]] = defaultdict(dict)
    for match, file in sorted(named, key=lambda pair: pair[0]["created"]):
        scans[start_time(match["start"]), match["sector"]][int(match["channel"])] = file
    return scans
