"""What a store says about itself: its length, its sources and their fingerprint."""

import json
from itertools import islice
from pathlib import Path
from typing import Literal, get_args

from allsky.config import Settings, parse_versioned
from allsky.errors import UserError

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
SplitRule = Literal["date", "ground", "unverified"]

ATTRIBUTE = "allsky"
SOURCES_FILE = "sources.jsonl"


class Footprint(Settings):
    """When and where some samples lie."""

    day: str
    """UTC, as YYYY-MM-DD."""
    south: float
    north: float
    west: float
    east: float
    spared_grid_lon: float | None = None
    """If set, the test blocks of the geostationary grid at this longitude are not included."""


class Source(Settings):
    """One scan or file that went into a store."""

    id: str
    files: tuple[str, ...]
    split: Split | SplitRule
    """The split that the user named, or the rule that chose."""
    missing_channels: tuple[str, ...] = ()
    synthetic: bool = False
    footprint: Footprint | None = None
    """Of the training and validation samples, if there are any and they are dated."""
    counts: dict[Split, int] = {}
    skipped: dict[str, int] = {}
    """How many samples were left out, by the reason."""
    fingerprint: str = ""
    """Of the store up to and including this source."""


class StoreRecord(Settings):
    """The summary in the attributes of a store's root group."""

    format_version: int = 1
    kind: Literal["chips"]
    channels: tuple[str, ...]
    split_rule: SplitRule | None = None
    """None while every source has had its split named by the user."""
    grid_lon: float | None = None
    """The geostationary grid whose blocks the `ground` rule uses."""
    complete: bool = False
    counts: dict[Split, int] = dict.fromkeys(SPLITS, 0)
    source_count: int = 0
    skipped: dict[str, int] = {}
    synthetic: bool = False
    fingerprint: str = ""

    @property
    def length(self) -> int:
        return sum(self.counts.values())


def is_store(path: Path) -> bool:
    """Whether a path looks like a Zarr v3 group."""
    return (path / "zarr.json").is_file()


def read_record(path: Path) -> StoreRecord:
    """The record of the store at `path`, finished or not."""
    if not path.exists():
        raise UserError(f"There is no store at {path}. Make one with `allsky prepare`.")
    try:
        text = json.loads((path / "zarr.json").read_bytes())["attributes"][ATTRIBUTE]
        (path / SOURCES_FILE).stat()
    except (OSError, ValueError, KeyError):
        raise UserError(
            f"{path} is not an allsky store, or not a whole one. Make one with `allsky prepare`."
        ) from None
    return parse_versioned(StoreRecord, text, path)


def read_finished_record(path: Path) -> StoreRecord:
    """The record of a store that is ready to train on or to score."""
    record = read_record(path)
    if not record.complete:
        raise UserError(
            f"{path} is still being written, or its `allsky prepare` was cut short. "
            "Wait for that command, or run it again."
        )
    return record


def read_sources(path: Path, record: StoreRecord) -> list[Source]:
    """The sources that `record` counts. Later lines are from a write that never finished."""
    with (path / SOURCES_FILE).open("rb") as lines:
        return [Source.model_validate_json(line) for line in islice(lines, record.source_count)]
