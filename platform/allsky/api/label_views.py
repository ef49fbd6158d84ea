"""Summing up and picturing labelled stores and CloudSat's orbits."""

from pathlib import Path
from typing import Any

import numpy as np

from allsky.api.chip_pictures import PLOTTED_CHIPS, chips_picture, true_colour
from allsky.pictures import Picture, Strip
from allsky.schedule import fixed_rows
from allsky.sources.cloudsat import Orbit, read_profiles
from allsky.store.packing import CHIP_PX, unpack
from allsky.store.record import BIN_KM, CURTAIN_BINS, Labels, StoreRecord

_SUMMARISED_CHIPS = 512
_SPARSE_SHARE, _DOT_PX = 0.01, 2
_TRACK_COLOUR = (1, 0.2, 0.1)
_ORBIT_ROWS, _ORBIT_COLUMNS = 4, 6


def summarise(values: np.ndarray, labels: Labels) -> dict[str, Any]:
    known = values[np.isfinite(values)]
    summary: dict[str, Any] = {
        "labels": labels.describe(),
        "labelled_share": len(known) / max(1, values.size),
    }
    if len(known) and labels.classes:
        shares = np.bincount(known.astype(int), minlength=len(labels.classes)) / len(known)
        summary["class_shares"] = dict(zip(labels.classes, shares.tolist(), strict=True))
    elif len(known):
        summary["label_range"] = [float(known.min()), float(known.max())]
    return summary


def summarise_store(store: Path, record: StoreRecord) -> dict[str, Any]:
    """From a fixed sample of the store, so that a large one takes no longer."""
    from allsky.store.arrays import StoreReader

    if not (record.labels and record.length):
        return {}
    rows = fixed_rows(0, min(_SUMMARISED_CHIPS, record.length), record.length).index
    summary = summarise(StoreReader(store).read("labels", rows), record.labels)
    return summary | ({"labels_sampled_in_chips": len(rows)} if len(rows) < record.length else {})


def labelled_picture(store: Path, record: StoreRecord, labels: Labels) -> Picture:
    """A few chips in colour and in one band, over their labels."""
    from allsky.store.arrays import StoreReader

    reader = StoreReader(store)
    rows = np.sort(fixed_rows(0, min(PLOTTED_CHIPS, record.length), record.length).index)
    chips, values = unpack(reader.read("chips", rows)), reader.read("labels", rows)
    band = chips_picture(store.name, record.bands, chips, rows).strips[-1]
    colours = true_colour(record.bands, lambda place: chips[:, place])

    def captioned(images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(band.images, images, strict=True))

    if labels.extent == "curtain":
        track = np.rint([reader.read(name, rows) for name in ("track_y", "track_x")])
        on_chip = ((track >= 0) & (track < CHIP_PX)).all(axis=0)
        colours[np.nonzero(on_chip)[0], *track[:, on_chip].astype(int)] = _TRACK_COLOUR
        strip = _curtains(captioned(values), labels)
    else:
        shown = _visible(values) if values.ndim > 1 else values[:, None, None]
        strip = Strip(labels.name, labels.unit, captioned(shown), labels.classes)
    return Picture(store.name, [Strip("true colour", "", captioned(colours)), band, strip])


def _visible(values: np.ndarray) -> np.ndarray:
    """Lone labelled pixels become dots."""
    shown = values.copy()
    for image, dots in zip(values, shown, strict=True):
        if (known := np.isfinite(image)).mean() < _SPARSE_SHARE:
            for y, x in np.argwhere(known):
                around = (slice(max(0, at - _DOT_PX), at + _DOT_PX + 1) for at in (y, x))
                dots[*around] = image[y, x]
    return shown


def _curtains(curtains: dict[str, np.ndarray], labels: Labels) -> Strip:
    images = {caption: curtain.T[::-1] for caption, curtain in curtains.items()}
    return Strip(labels.name, "", images, labels.classes, top_km=CURTAIN_BINS * BIN_KM)


def describe_orbit(orbit: Orbit) -> tuple[dict[str, Any], Picture]:
    profiles = read_profiles(orbit)
    good = np.flatnonzero(np.isfinite(profiles.cloud[:, -1]))
    labels, times = Labels.cloud_curtains(orbit.product), profiles.time.astype("datetime64[s]")
    description = {
        "kind": f"CloudSat {orbit.product}",
        "synthetic": profiles.synthetic,
        "orbit": orbit.number,
        "time": f"{times[0]} to {times[-1]} UTC",
        "rays": len(times),
        "good_rays": len(good),
    } | summarise(profiles.cloud[good], labels)
    rays = np.arange(good[0], good[-1] + 1) if len(good) else np.arange(len(times))
    pieces = np.array_split(rays, min(_ORBIT_ROWS * _ORBIT_COLUMNS, -(-len(rays) // CHIP_PX)))
    curtains = [
        (
            f"ray {p[0]}: lat {profiles.lat[p[0]]:.0f}, lon {profiles.lon[p[0]]:.0f}",
            profiles.cloud[p],
        )
        for p in pieces
    ]
    rows = range(0, len(curtains), _ORBIT_COLUMNS)
    strips = [_curtains(dict(curtains[n : n + _ORBIT_COLUMNS]), labels) for n in rows]
    return description, Picture(f"{orbit.product}, orbit {orbit.number}", strips)
