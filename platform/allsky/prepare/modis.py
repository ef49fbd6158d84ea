"""MODIS as sources of chips: a satellite's day as a composite, or each granule as scanned."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from allsky.channels import MODIS
from allsky.errors import UnreadableFile, UserError, listing
from allsky.maps import one_ahead
from allsky.prepare.chips import cut, side_by_side, split_rule, usable
from allsky.prepare.composite import MAX_SOLAR_ZENITH_DEGREES, Composite, Window, probes
from allsky.prepare.fill import Block, OnePart, Part, Plan, is_settled
from allsky.region import Region
from allsky.sources.modis_files import Granule, granule_of
from allsky.store import composites, splits
from allsky.store.composites import PLANES, PX_PER_DEGREE, STRIP_PX
from allsky.store.layout import TIME_DTYPE
from allsky.store.packing import CHIP_PX, is_missing, unpack
from allsky.store.record import Source, StoreRecord

if TYPE_CHECKING:
    from allsky.sources.modis import ModisReader

_DAYLIGHT_RULE = f"the daylight rule (solar zenith under {MAX_SOLAR_ZENITH_DEGREES}°)"
_NIGHT = f"granules in which nothing passed {_DAYLIGHT_RULE}"
_OUTSIDE = "granules with no daylit pixel in --bbox"
# Every fourth 5 km sample: 100 km apart at the swath's edge.
_SURVEY_EVERY, _SURVEY_MARGIN_DEGREES = 4, 0.8
_FROM_THE_CENTRE = np.argsort(np.hypot(*np.indices((CHIP_PX, CHIP_PX)) - CHIP_PX // 2), axis=None)


@lru_cache(maxsize=512)  # two days, each of whose tiles asks about every granule
def _survey(granule: Granule, modified_ns: int) -> tuple[np.ndarray, np.ndarray, bool]:
    from allsky.sources.modis import read_ties

    ties = read_ties(granule)
    lon, lat, solar_zenith = (probes(field, 2, _SURVEY_EVERY) for field in ties[:3])
    if not np.isfinite(lon + lat + solar_zenith).any():
        raise UnreadableFile(granule.file, "it has no geolocation")
    daylit = solar_zenith < MAX_SOLAR_ZENITH_DEGREES + 1
    return np.where(daylit, lon, np.nan), lat, bool((ties[2] < MAX_SOLAR_ZENITH_DEGREES).any())


def _daylit_scans(granule: Granule, window: Window) -> slice | None:
    """Those that may reach a window."""
    lon, lat, _ = _survey(granule, granule.file.lstat().st_mtime_ns)
    scans = np.flatnonzero(window.near(lon, lat, _SURVEY_MARGIN_DEGREES).any(axis=1))
    return slice(int(scans[0]), int(scans[-1]) + 1) if len(scans) else None


def _why_unused(granule: Granule, region: Region) -> Iterator[Block]:
    """Nothing, for a granule that may give chips."""
    try:
        if not _survey(granule, granule.file.lstat().st_mtime_ns)[2]:
            yield Block(skipped={_NIGHT: 1})
        elif not any(_daylit_scans(granule, window) for window in Window.covering(region)):
            yield Block(skipped={_OUTSIDE: 1})
    except UnreadableFile as error:
        yield Block(set_aside=(error,))


def _in_region(block: Block, region: Region) -> Block:
    if not len(block) or region == Region():
        return block
    inside = region.contains(block.samples["lon"], block.samples["lat"])
    return block.where(inside, "centred outside --bbox")


@dataclass(frozen=True)
class Swath(OnePart):
    granule: Granule
    region: Region
    allow_missing: frozenset[str]

    @property
    def id(self) -> str:
        return self.granule.id

    @property
    def files(self) -> list[Path]:
        return [self.granule.file]

    def blocks(self) -> Iterator[Block]:
        from allsky.sources.modis import ModisReader

        if unused := list(_why_unused(self.granule, self.region)):
            yield from unused
            return
        reader = ModisReader(self.granule, self.allow_missing)
        for block in cut(reader, tie_points=True):
            if len(block):
                daylit = block.samples["solar_zenith"] < MAX_SOLAR_ZENITH_DEGREES
                block = block.where(daylit, f"chips that did not pass {_DAYLIGHT_RULE}")
            yield _in_region(block, self.region)
        yield Block(set_aside=reader.set_aside)


@dataclass(frozen=True)
class Day:
    """Terra and Aqua pass hours apart, so each has composites of its own."""

    granules: tuple[Granule, ...]
    region: Region
    allow_missing: frozenset[str]
    with_rasters: bool

    @property
    def date(self) -> date:
        return self.granules[0].time.date()

    @property
    def id(self) -> str:
        return f"{self.granules[0].platform}_{self.date}"

    @property
    def files(self) -> list[Path]:
        return [granule.file for granule in self.granules]

    @property
    def parts(self) -> list[Part]:
        tiles = [tile for window in Window.covering(self.region) for tile in window.tiles()]
        return [self._unused, *(partial(self._tile, tile) for tile in tiles)]

    def _unused(self) -> Iterator[Block]:
        for granule in self.granules:
            yield from _why_unused(granule, self.region)

    def _readers(self, window: Window) -> Iterator["ModisReader | UnreadableFile"]:
        from allsky.sources.modis import ModisReader

        for granule in self.granules:
            try:
                if scans := _daylit_scans(granule, window):
                    reader = ModisReader(granule, self.allow_missing, scans)
                    _ = reader.geolocation  # HDF4 must stay in this one thread
                    yield from reader.set_aside
                    yield reader
            except UnreadableFile as error:
                yield error

    def _tile(self, window: Window) -> Iterator[Block]:
        composite, synthetic, missing = None, False, set[str]()
        for reader in one_ahead(self._readers(window)):
            if isinstance(reader, UnreadableFile):
                yield Block(set_aside=(reader,))
                continue
            composite = composite or Composite(window)
            composite.add(reader)
            synthetic |= reader.synthetic
            missing.update(reader.missing_channels)
        if composite is None:
            return
        labels = Block(
            missing_channels=tuple(n for n in MODIS if n in missing), synthetic=synthetic
        )
        for top in range(0, window.shape[0] - CHIP_PX + 1, CHIP_PX):
            if samples := self._chips(composite, top):
                yield _in_region(usable(samples, labels.missing_channels, synthetic), self.region)
        for top in range(0, window.shape[0], STRIP_PX) if self.with_rasters else ():
            strip = composite.planes[:, top : top + STRIP_PX]
            if not is_missing(strip[-1]).all():
                yield replace(labels, raster=(window.top + top, window.left, strip.copy()))

    def _chips(self, composite: Composite, top: int) -> dict[str, np.ndarray]:
        """A row's chips that any granule reached, dated by the seen pixel nearest their centre."""
        window = composite.window
        whole_px = window.shape[1] // CHIP_PX * CHIP_PX
        if not whole_px:
            return {}
        row = side_by_side(composite.planes[:, top : top + CHIP_PX, :whole_px])
        seen = ~is_missing(row[:, -1]).reshape(len(row), -1)[:, _FROM_THE_CENTRE]
        reached = np.flatnonzero(seen.any(axis=1))
        if not len(reached):
            return {}
        y, x = np.divmod(_FROM_THE_CENTRE[seen[reached].argmax(axis=1)], CHIP_PX)
        central = dict(zip(PLANES, row[reached, :, y, x].T, strict=True))
        block_row = np.full(len(reached), (window.top + top) // CHIP_PX)
        block_column = window.left // CHIP_PX + reached
        start = np.datetime64(self.date) + central["granule_start"].astype("timedelta64[m]")
        return {
            "chips": row[reached, : len(MODIS)],
            "time": start.astype(TIME_DTYPE),
            "solar_zenith": unpack(central["solar_zenith"]),
            "view_zenith": unpack(central["view_zenith"]),
            "lat": 90 - (block_row + 0.5) * CHIP_PX / PX_PER_DEGREE,
            "lon": (block_column + 0.5) * CHIP_PX / PX_PER_DEGREE - 180,
            "grid": np.full(len(reached), splits.COMPOSITE_GRID),
            "block_row": block_row,
            "block_column": block_column,
        }


def _keeping(folder: Path, day: Day, blocks: Iterator[Block]) -> Iterator[Block]:
    """Pass a day's blocks on, and write its composite from them."""
    windows, path = Window.covering(day.region), folder / f"{day.id}.zarr"
    files = [(file.name, file.lstat().st_size, file.lstat().st_mtime_ns) for file in day.files]
    digest = hashlib.sha256(repr((windows, files)).encode())
    made_from = f"{len(day.files)} MODIS L1B granules, list {digest.hexdigest()[:16]}"
    if composites.holds(path, made_from):
        yield from blocks
        return
    rows, left = range(windows[0].top, windows[0].bottom), windows[0].left
    columns = range(left, left + sum(window.shape[1] for window in windows))
    with composites.writing_composite(path, day.date, rows, columns, made_from) as write:
        for block in blocks:
            if block.raster:
                top, left, planes = block.raster
                write(top, left, planes, block.synthetic)
            yield block


def _require_same_granules(days: Sequence[Day], held: Sequence[Source]) -> None:
    finished = {source.id: source for source in held if is_settled(source)}
    for day in (day for day in days if day.id in finished):
        used = {granule_of(Path(name)).id for name in finished[day.id].files}
        if late := [granule.file.name for granule in day.granules if granule.id not in used]:
            raise UserError(
                f"The store has the composite {day.id}, made without {listing(late, most=3)}. "
                "Samples never change, so leave that day out, or choose another --out."
            )


def plan_modis(
    granules: Sequence[Granule],
    region: Region,
    allow_missing: frozenset[str],
    *,
    swath: bool = False,
    composites_folder: Path | None = None,
    held: Sequence[Source] = (),
) -> Plan:
    """`held` are the sources of the store that is being extended."""
    options = {"--swath": "on"} if swath else {}
    if region != Region():
        options["--bbox"] = ",".join(f"{edge:g}" for edge in region)
    rule = split_rule([granule.time for granule in granules])
    record = StoreRecord(
        kind="chips", channels=MODIS, split_rule=rule, options=options, tie_points=swath
    )
    if swath:
        return Plan([Swath(g, region, allow_missing) for g in granules], record, len(granules))
    by_day = defaultdict(list)
    for granule in granules:
        by_day[granule.time.date(), granule.platform].append(granule)
    days = [
        Day(tuple(by_day[key]), region, allow_missing, bool(composites_folder))
        for key in sorted(by_day)
    ]
    _require_same_granules(days, held)
    watch = partial(_keeping, composites_folder) if composites_folder else None
    return Plan(days, record, len(granules), watch=watch, commit_each=True)
