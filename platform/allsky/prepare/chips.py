"""Filling a chip store from sources, whatever they are and wherever they are read."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from allsky.errors import UserError, listing
from allsky.store import splits
from allsky.store.layout import TIME_DTYPE, chip_layout
from allsky.store.packing import FILL
from allsky.store.record import SPLITS, Footprint, Source, Split, SplitRule, StoreRecord
from allsky.store.writer import StoreWriter, writing

MAX_MISSING_SHARE = 0.25
"""Of a chip's pixels, in the channels that its source has."""


@dataclass(frozen=True)
class Block:
    """Some chips of a source: packed `chips`, and whichever coordinates are known."""

    samples: dict[str, np.ndarray]
    skipped: dict[str, int] = field(default_factory=dict)
    synthetic: bool = False


class ChipSource(Protocol):
    """A scan or a file. It is small, and can be sent to another process to be read."""

    @property
    def id(self) -> str: ...
    @property
    def files(self) -> Sequence[Path]: ...
    @property
    def missing_channels(self) -> tuple[str, ...]: ...
    @property
    def time(self) -> Any: ...
    def blocks(self) -> Iterator[Block]: ...


FlatMap = Callable[[Callable[[Any], Iterator[Any]], Sequence[Any]], Iterator[Any]]
"""Applies a generator function to items, here or on a cluster, and yields its output in order."""


def serial_map(function: Callable[[Any], Iterator[Any]], items: Sequence[Any]) -> Iterator[Any]:
    """The `FlatMap` that works in this process."""
    for item in items:
        yield from function(item)


def usable(samples: dict[str, np.ndarray], absent_channels: int = 0) -> Block:
    """The block of those samples that have enough pixels."""
    chips = samples["chips"]
    missing = np.count_nonzero(chips == FILL, axis=(1, 2, 3)) / chips[0, 0].size - absent_channels
    keep = missing <= MAX_MISSING_SHARE * (chips.shape[1] - absent_channels)
    if keep.all():
        return Block(samples)
    reason = f"over {MAX_MISSING_SHARE:.0%} of pixels missing"
    return Block({name: values[keep] for name, values in samples.items()}, {reason: sum(~keep)})


def write_chips(
    sources: Sequence[ChipSource],
    channels: tuple[str, ...],
    out: Path,
    *,
    split: Split | None = None,
    flat_map: FlatMap = serial_map,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> int:
    """Add the sources that the store at `out` does not yet hold. Returns how many chips that is."""
    with writing(out, chip_layout(channels), StoreRecord(kind="chips", channels=channels)) as store:
        length_before = store.length
        assignment = split or _rule(store, sources)
        pending = _not_yet_held(store, sources, assignment)
        on_progress(0, len(pending))
        blocks = flat_map(_blocks_then_none, pending)
        for done, source in enumerate(pending, start=1):
            _write_source(store, source, iter(blocks.__next__, None), assignment)
            on_progress(done, len(pending))
        if not store.length:
            reasons = listing(f"{n} with {why}" for why, n in store.record.skipped.items())
            raise UserError(
                f"The input holds no usable 128 × 128 chip ({reasons or 'it is too small'})."
            )
        return store.length - length_before


def _blocks_then_none(source: ChipSource) -> Iterator[Block | None]:
    yield from source.blocks()
    yield None


def _rule(store: StoreWriter, sources: Sequence[ChipSource]) -> SplitRule:
    if sources[0].time is None:
        return "unverified"
    if store.record.split_rule is None:
        times = np.array([source.time for source in sources], TIME_DTYPE)
        store.update(split_rule=splits.choose_rule(times))
    assert store.record.split_rule
    return store.record.split_rule


def _not_yet_held(
    store: StoreWriter, sources: Sequence[ChipSource], assignment: Split | SplitRule
) -> list[ChipSource]:
    held = {source.id: source for source in store.sources}
    for source in sources:
        if source.id in held and held[source.id].split != assignment:
            raise UserError(
                f"{store.path} already holds {held[source.id].files[0]} with the split "
                f"'{held[source.id].split}', and samples never move. Choose another --out."
            )
    return list({source.id: source for source in sources if source.id not in held}.values())


def _write_source(
    store: StoreWriter, source: ChipSource, blocks: Iterator[Block], assignment: Split | SplitRule
) -> None:
    skipped: Counter[str] = Counter()
    synthetic = False
    footprints = []
    for block in blocks:
        skipped.update({reason: int(count) for reason, count in block.skipped.items()})
        synthetic |= block.synthetic
        if not len(block.samples["chips"]):
            continue
        chosen = _assign(store, source, block.samples, assignment)
        store.append(block.samples, chosen)
        if source.time is not None and (seen := chosen != splits.TEST).any():
            lat, lon = block.samples["lat"][seen], block.samples["lon"][seen]
            footprints.append(
                Footprint(
                    day=f"{source.time:%Y-%m-%d}",
                    south=lat.min(),
                    north=lat.max(),
                    west=lon.min(),
                    east=lon.max(),
                    spared_grid_lon=store.record.grid_lon if assignment == "ground" else None,
                )
            )
    store.end_source(
        Source(
            id=source.id,
            files=tuple(file.name for file in source.files),
            split=assignment,
            missing_channels=source.missing_channels,
            synthetic=synthetic,
            footprint=next(iter(splits.merge(footprints)), None),
            skipped=skipped,
        )
    )


def _assign(
    store: StoreWriter,
    source: ChipSource,
    samples: dict[str, np.ndarray],
    assignment: Split | SplitRule,
) -> np.ndarray:
    count = len(samples["chips"])
    if assignment == "unverified":
        return splits.by_order(store.length + np.arange(count))
    if assignment == "date":
        return splits.by_date(samples["time"])
    if assignment != "ground":
        return np.full(count, SPLITS.index(assignment))
    grid_lon = float(samples["grid_lon"][0])
    if store.record.grid_lon not in (None, grid_lon):
        raise UserError(
            f"{source.id} was seen from {grid_lon}°, but {store.path} is split by blocks of the "
            f"view from {store.record.grid_lon}°, so its splits would share ground. Use a store "
            f"per satellite, start a store with {splits.MIN_DAYS} days or more, or name a --split."
        )
    store.update(grid_lon=grid_lon)
    return splits.by_ground(samples["grid_row"], samples["grid_column"])
