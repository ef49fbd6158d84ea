"""Choosing what to draw of scenes and chips."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from allsky.channels import Channel, nearest
from allsky.pictures import Picture, Strip
from allsky.schedule import fixed_rows
from allsky.sources.scene import SceneReader
from allsky.store.packing import CHIP_PX, unpack
from allsky.store.record import StoreRecord

if TYPE_CHECKING:
    from allsky.report.clusters import Sheet

PLOTTED_CHIPS = 6

_PLOTTED_UM = (0.86, 3.9, 6.8, 11.0)
_WINDOW_UM = 11.0
_MAX_SCENE_PX = 1500
_MAPPED_CHIPS = 20_000
_SHEET_CHIPS = 5


def _plotted(bands: Sequence[Channel]) -> list[int]:
    places = [nearest(bands, wavelength_um) for wavelength_um in _PLOTTED_UM]
    return [place for place in places if place is not None] or list(range(len(bands)))[:4]


def true_colour(bands: Sequence[Channel], read: Callable[[int], np.ndarray]) -> np.ndarray:
    """(…, 3). None of SatVision's bands is green, so that is mixed from the others."""
    red, blue, near = (
        np.nan * read(0) if (place := nearest(bands, wavelength_um)) is None else read(place)
        for wavelength_um in (0.65, 0.47, 0.86)
    )
    red, blue = np.where(np.isnan(red), blue, red), np.where(np.isnan(blue), red, blue)
    green = 0.45 * (red + blue) + 0.1 * np.where(np.isnan(near), red, near)
    return np.sqrt(np.nan_to_num(np.stack([red, green, blue], axis=-1) / 90).clip(0, 1))


def scene_picture(reader: SceneReader) -> Picture:
    narrow = reader.width < CHIP_PX  # as the subsets along CloudSat's track are: drawn lying down
    step = 1 if narrow else -(-max(reader.height, reader.width) // _MAX_SCENE_PX)

    def read(place: int) -> np.ndarray:
        name, rows = reader.bands[place].name, step * CHIP_PX
        strips = (
            reader.read(name, top, min(reader.height, top + rows))[::step, ::step].copy()
            for top in range(0, reader.height, rows)
        )
        image = np.concatenate(list(strips))
        return image.T if narrow else image

    shown = [(reader.bands[place], place) for place in _plotted(reader.bands)]
    strips = [
        Strip(band.name, band.unit, {"": read(place)})
        for band, place in shown
        if band.name not in reader.missing_channels
    ]
    colour = Strip("true colour", "", {"true colour": true_colour(reader.bands, read)})
    return Picture(reader.id, [colour, *strips])


def chips_picture(
    name: str, bands: Sequence[Channel], chips: np.ndarray, rows: np.ndarray
) -> Picture:
    captions = [f"chip {row}" for row in rows]
    strips = [
        Strip(bands[n].name, bands[n].unit, dict(zip(captions, chips[:, n], strict=True)))
        for n in _plotted(bands)
    ]
    return Picture(name, strips)


def cluster_sheets(store: Path, record: StoreRecord) -> list["Sheet"]:
    """From a fixed sample of the store, so that a large one takes no longer."""
    from allsky.report.clusters import Sheet
    from allsky.store.arrays import StoreReader

    reader = StoreReader(store)
    rows = fixed_rows(0, min(_MAPPED_CHIPS, record.length), record.length).index
    cluster, lon, lat = (reader.read(name, rows) for name in ("cluster", "lon", "lat"))
    window, sheets = nearest(record.bands, _WINDOW_UM), []
    for number in np.unique(cluster):
        own = cluster == number
        bands = unpack(reader.read("chips", rows[own][:_SHEET_CHIPS])).swapaxes(0, 1)
        sheets.append(
            Sheet(
                label=f"cluster {number}\n{own.mean():.0%}",
                lon_lat=np.array([lon[own], lat[own]]),
                colour=true_colour(record.bands, bands.__getitem__),
                kelvin=np.nan * bands[0] if window is None else bands[window],
            )
        )
    return sheets
