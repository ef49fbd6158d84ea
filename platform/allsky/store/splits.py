"""Rules that give each sample its split, and tell which samples a model has already seen.

Each rule deals samples into ten lots: one for validation, one for test and eight for training. A
lot depends on the sample alone, so extending a store moves nothing.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from allsky.store.packing import CHIP_PX
from allsky.store.record import SPLITS, Footprint, SplitRule

TRAIN, VAL, TEST = range(len(SPLITS))
MIN_DAYS = 10
"""With fewer days than this, a split by date would rest on one day's weather."""

_SPLIT_OF_LOT = np.array([TRAIN] * 2 + [VAL] + [TRAIN] * 4 + [TEST] + [TRAIN] * 2)
# Footprints hold chip centres. Near the limb, a chip reaches about this far from its own.
_REACH_DEGREES = 3.0


def by_date(times: np.ndarray) -> np.ndarray:
    """Whole UTC days."""
    return _SPLIT_OF_LOT[times.astype("datetime64[D]").astype(np.int64) % 10]


def by_ground(grid_rows: np.ndarray, grid_columns: np.ndarray) -> np.ndarray:
    """Chip-sized blocks of a fixed grid, in a lattice of which any 3 × 4 blocks hold every lot."""
    return _SPLIT_OF_LOT[(grid_rows // CHIP_PX * 3 + grid_columns // CHIP_PX) % 10]


def by_order(rows: np.ndarray) -> np.ndarray:
    """Place in the store, for samples of unknown time and place."""
    return _SPLIT_OF_LOT[rows % 10]


def choose_rule(times: np.ndarray) -> SplitRule:
    """By date if there are enough dates to fill every split, and otherwise by ground."""
    days = np.unique(times.astype("datetime64[D]"))
    enough = len(days) >= MIN_DAYS and len(set(by_date(days))) == len(SPLITS)
    return "date" if enough else "ground"


def merge(footprints: Iterable[Footprint]) -> tuple[Footprint, ...]:
    """One footprint per day that covers all of that day's."""
    merged: dict[tuple[str, float | None], Footprint] = {}
    for new in footprints:
        old = merged.get((new.day, new.spared_grid_lon), new)
        merged[new.day, new.spared_grid_lon] = Footprint(
            day=new.day,
            south=min(old.south, new.south),
            north=max(old.north, new.north),
            west=min(old.west, new.west),
            east=max(old.east, new.east),
            spared_grid_lon=new.spared_grid_lon,
        )
    return tuple(merged.values())


def overlaps(chips: Mapping[str, np.ndarray], footprints: Iterable[Footprint]) -> np.ndarray:
    """Which chips, given their coordinates, meet any footprint in both time and place."""
    days = np.datetime_as_string(chips["time"], unit="D")
    wanted = set(days)
    lat, lon = chips["lat"], chips["lon"]
    on_test_ground = by_ground(chips["grid_row"], chips["grid_column"]) == TEST
    seen = np.zeros(len(days), bool)
    for box in (box for box in footprints if box.day in wanted):
        lon_gap = np.abs((lon - (box.west + box.east) / 2 + 180) % 360 - 180)
        near = (
            (lat >= box.south - _REACH_DEGREES)
            & (lat <= box.north + _REACH_DEGREES)
            & (lon_gap <= (box.east - box.west) / 2 + _REACH_DEGREES / np.cos(np.radians(lat)))
        )
        if box.spared_grid_lon is not None:
            near &= ~(on_test_ground & np.isclose(chips["grid_lon"], box.spared_grid_lon))
        seen |= near & (days == box.day)
    return seen
