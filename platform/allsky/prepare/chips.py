"""Cutting any imager's scenes into chips, and which chips are worth keeping."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np

from allsky.prepare.fill import Block
from allsky.sources.scene import SceneReader, locate
from allsky.store import splits
from allsky.store.layout import TIE_PX, TIME_DTYPE
from allsky.store.packing import CHIP_PX, is_missing, pack
from allsky.store.record import SplitRule

MAX_MISSING_SHARE = 0.25
"""Of a chip's pixels, in the channels that its source has."""

_CENTRE_PX = (CHIP_PX - 1) / 2
# Close enough together that no cell of ground fits between them, but near the poles.
_PROBES_PX = np.linspace(0, CHIP_PX - 1, 9)[np.indices((9, 9)).reshape(2, -1)]


def usable(
    samples: dict[str, np.ndarray], missing_channels: tuple[str, ...] = (), synthetic: bool = False
) -> Block:
    """The block of those chips that have enough pixels."""
    chips, absent = samples["chips"], len(missing_channels)
    missing = np.array([np.count_nonzero(is_missing(chip)) for chip in chips]) / CHIP_PX**2
    return Block(samples, missing_channels=missing_channels, synthetic=synthetic).where(
        missing - absent <= MAX_MISSING_SHARE * (chips.shape[1] - absent),
        f"over {MAX_MISSING_SHARE:.0%} of pixels missing",
    )


def side_by_side(strip: np.ndarray) -> np.ndarray:
    """A view of (…, 128, n · 128) as (n, …, 128, 128)."""
    return np.moveaxis(strip.reshape(*strip.shape[:-1], -1, CHIP_PX), -2, 0)


def cut(reader: SceneReader, *, tie_points: bool = False) -> Iterator[Block]:
    """One block per row of chips.

    On a fixed grid, chips are its blocks wherever the scene lies, so a chip shows the same ground
    in every scene. A swath loses equally much at both edges, where its pixels are largest.
    """
    first_left = -reader.first_column % CHIP_PX
    if reader.grid is None:
        first_left = reader.width % CHIP_PX // 2
    lefts = np.arange(first_left, reader.width - CHIP_PX + 1, CHIP_PX)
    if not len(lefts):
        yield Block(skipped={f"scenes under {CHIP_PX} pixels wide": 1})
        return
    for top in range(-reader.first_row % CHIP_PX, reader.height - CHIP_PX + 1, CHIP_PX):
        chips = np.empty((len(lefts), len(reader.bands), CHIP_PX, CHIP_PX), np.uint16)
        for place, band in enumerate(reader.bands):
            strip = reader.read(band.name, top, top + CHIP_PX, pack)
            chips[:, place] = side_by_side(strip[:, lefts[0] : lefts[-1] + CHIP_PX])
        tops = np.full_like(lefts, top)
        samples = locate(reader, tops + _CENTRE_PX, lefts + _CENTRE_PX) | {
            "chips": chips,
            "time": np.full(len(lefts), reader.time, TIME_DTYPE),
            **_ground(reader, tops, lefts),
        }
        if tie_points:
            ties = np.broadcast_arrays(top + TIE_PX[:, None], lefts[:, None, None] + TIE_PX)
            samples["tie_lon"], samples["tie_lat"] = reader.lon_lat(*ties)
        yield usable(samples, reader.missing_channels, reader.synthetic)


def _ground(reader: SceneReader, tops: np.ndarray, lefts: np.ndarray) -> dict[str, np.ndarray]:
    if reader.grid is None:
        rows, columns = tops[:, None] + _PROBES_PX[0], lefts[:, None] + _PROBES_PX[1]
        return splits.ground_cells(*reader.lon_lat(rows, columns))
    return {
        "grid": np.full(len(lefts), reader.grid),
        "block_row": (tops + reader.first_row) // CHIP_PX,
        "block_column": (lefts + reader.first_column) // CHIP_PX,
    }


def split_rule(times: Sequence[datetime]) -> SplitRule:
    """By date if there are enough dates, and otherwise by ground."""
    return "date" if splits.has_enough_days(np.array(times, TIME_DTYPE)) else "ground"
