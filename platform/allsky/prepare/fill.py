"""Filling a store from sources, whatever they are and wherever they are read."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from allsky.errors import UserError, listing
from allsky.store import splits
from allsky.store.record import SPLITS, Source, Split, SplitRule, StoreRecord
from allsky.store.writer import StoreWriter, writing


@dataclass(frozen=True)
class Block:
    """Some samples of a source, by variable, as they will be stored. There may be none."""

    samples: dict[str, np.ndarray] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    repaired: dict[str, int] = field(default_factory=dict)
    missing_channels: tuple[str, ...] = ()
    synthetic: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.samples.values()), ()))


class SampleSource(Protocol):
    """A scan, an event or a file. It is small, and can be sent to another process to be read."""

    @property
    def id(self) -> str: ...
    @property
    def files(self) -> Sequence[Path | str]: ...
    def blocks(self) -> Iterator[Block]: ...


@dataclass(frozen=True)
class Plan:
    """What to write: sources, and the record of a store that does not exist yet."""

    sources: Sequence[SampleSource]
    empty: StoreRecord
    """Its split rule becomes the store's, unless that already has one."""


FlatMap = Callable[[Callable[[Any], Iterator[Any]], Sequence[Any]], Iterator[Any]]
"""Applies a generator function to items, here or on a cluster, and yields its output in order."""


def serial_map(function: Callable[[Any], Iterator[Any]], items: Sequence[Any]) -> Iterator[Any]:
    """The `FlatMap` that works in this process."""
    for item in items:
        yield from function(item)


def keep(samples: dict[str, np.ndarray], kept: np.ndarray, reason: str, **rest: Any) -> Block:
    """The block of the samples that are `kept`, which counts the others under `reason`."""
    if kept.all():
        return Block(samples, **rest)
    chosen = {name: values[kept] for name, values in samples.items()}
    return Block(chosen, {reason: int(np.sum(~kept))}, **rest)


def fill_store(
    plan: Plan,
    out: Path,
    *,
    split: Split | None = None,
    flat_map: FlatMap = serial_map,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> int:
    """Add the sources that the store at `out` does not yet hold. Returns the samples added."""
    unruled = plan.empty.model_copy(update={"split_rule": None, "split_cuts": None})
    with writing(out, unruled) as store:
        length_before = store.length
        assignment = split or _rule(store, plan.empty)
        pending = _not_yet_held(store, plan.sources, assignment)
        on_progress(0, len(pending))
        blocks = flat_map(_blocks_then_none, pending)
        for done, source in enumerate(pending, start=1):
            _write_source(store, source, iter(blocks.__next__, None), assignment)
            on_progress(done, len(pending))
        if not store.length:
            reasons = listing(f"{why}: {n}" for why, n in store.tally("skipped").items())
            raise UserError(f"The input holds no usable sample ({reasons or 'it is too small'}).")
        return store.length - length_before


def _blocks_then_none(source: SampleSource) -> Iterator[Block | None]:
    yield from source.blocks()
    yield None


def _rule(store: StoreWriter, proposed: StoreRecord) -> SplitRule:
    if proposed.split_rule is None:
        return "unverified"
    undecided = proposed.split_rule == "period" and proposed.split_cuts is None
    if store.record.split_rule is None and not undecided:
        store.update(split_rule=proposed.split_rule, split_cuts=proposed.split_cuts)
    return store.record.split_rule or proposed.split_rule


def _not_yet_held(
    store: StoreWriter, sources: Sequence[SampleSource], assignment: Split | SplitRule
) -> list[SampleSource]:
    # A source that gave nothing is tried again, since its files may have been mended.
    held = {source.id: source for source in store.sources if any(source.counts.values())}
    for source, old in ((source, held[source.id]) for source in sources if source.id in held):
        if old.split != assignment:
            raise UserError(
                f"{store.path} already holds {old.files[0]} with the split '{old.split}', and "
                "samples never move. Choose another --out."
            )
        if old.missing_channels and len(source.files) > len(old.files):
            raise UserError(
                f"{store.path} holds {old.id} without {listing(old.missing_channels)}, for which "
                "there are files now. Samples never change, so choose another --out."
            )
    return list({source.id: source for source in sources if source.id not in held}.values())


def _write_source(
    store: StoreWriter, source: SampleSource, blocks: Iterator[Block], assignment: Split | SplitRule
) -> None:
    skipped: Counter[str] = Counter()
    repaired: Counter[str] = Counter()
    last, footprints = Block(), []
    for last in blocks:
        skipped.update(last.skipped)
        repaired.update(last.repaired)
        if not len(last):
            continue
        chosen = _assign(store, source, last, assignment)
        store.append(last.samples, chosen)
        if "time" in last.samples and (seen := chosen != splits.TEST).any():
            places = {name: v[seen] for name, v in last.samples.items() if v.ndim == 1}
            spared_grid = int(places["grid"][0]) if assignment == "ground" else None
            footprints.append(splits.footprint(places, spared_grid))
    store.end_source(
        Source(
            id=source.id,
            files=tuple(Path(file).name for file in source.files),
            split=assignment,
            missing_channels=last.missing_channels,
            synthetic=last.synthetic,
            footprints=splits.merge(footprints),
            skipped=+skipped,
            repaired=+repaired,
        )
    )


def _assign(
    store: StoreWriter, source: SampleSource, block: Block, assignment: Split | SplitRule
) -> np.ndarray:
    samples, record = block.samples, store.record
    match assignment:
        case "unverified":
            return splits.by_order(store.length + np.arange(len(block)))
        case "date":
            return splits.by_date(samples["time"])
        case "period":
            if record.split_cuts is None:  # too few dates so far; later input decides
                return np.full(len(block), splits.TRAIN)
            return splits.by_period(samples.get("episode_time", samples["time"]), record.split_cuts)
        case "ground":
            # Satellites see each other's ground at the same moment, under other blocks.
            if record.kind == "chips":
                if record.grid not in (None, grid := int(samples["grid"][0])):
                    raise UserError(
                        f"{source.id} is from another satellite position than the rest of "
                        f"{store.path}, so splits by block would share ground. Use a store for "
                        f"each, start one with {splits.MIN_DAYS} days or more, or name a --split."
                    )
                store.update(grid=grid)
            return splits.by_ground(samples["block_row"], samples["block_column"])
        case _:
            return np.full(len(block), SPLITS.index(assignment))
