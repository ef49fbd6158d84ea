"""Describing and drawing a store, a model or raw files."""

import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from allsky.api.models import model_folder
from allsky.channels import ABI, MODIS, channel
from allsky.errors import UserError, listing
from allsky.files import absolute
from allsky.models.card import CARD_FILE, read_card
from allsky.pictures import Picture, Strip
from allsky.schedule import fixed_rows
from allsky.sources.abi_files import Scan, find_scans, is_abi_file
from allsky.sources.chip_files import is_chip_file, read_chips
from allsky.store.layout import minutes_of
from allsky.store.packing import CHIP_PX, unpack
from allsky.store.record import StoreRecord, is_store, read_record, read_sources

if TYPE_CHECKING:
    from allsky.store.arrays import StoreReader

_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
_PLOTTED_CHIPS = 6
_PLOTTED_PLACES = (1, 5, 7, 11)  # near infrared, 3.9 µm, water vapour and the window


def inspect(path: str | os.PathLike[str], plot: str | os.PathLike[str] | None = None) -> dict:
    """Describe whatever is at `path`, and draw it to the image file `plot` if one is named."""
    if plot is not None and Path(plot).suffix.lower() not in _PLOT_SUFFIXES:
        raise UserError(f"--plot takes a file that ends in one of {listing(_PLOT_SUFFIXES)}.")
    if str(path).startswith("models:") or (absolute(path) / CARD_FILE).is_file():
        if plot:
            raise UserError("A model alone has no picture. Its run's folder has reconstructions.")
        return _describe_model(model_folder(path))

    target = absolute(path)
    if is_store(target):
        description = describe_store(target)
        picture = plot and _store_picture(target)
    elif target.is_file() and is_chip_file(target):
        description, picture = _describe_chip_file(target)
    elif target.is_file() and target.suffix.lower() == ".nc" and not is_abi_file(target):
        description, picture = _describe_frames(target)
    else:
        scans = find_scans(path)
        description = _describe_scans(scans)
        picture = plot and _scan_picture(scans[0])
    if plot and picture:
        from allsky.report.figures import draw

        draw(picture, absolute(plot), picture.name, synthetic=description.get("synthetic", False))
        description["plot"] = str(absolute(plot))
    return description


def describe_store(store: Path) -> dict[str, Any]:
    """A store's record, with a summary of its sources."""
    record = read_record(store)
    sources = read_sources(store, record)
    days = sorted({box.start.date() for source in sources for box in source.footprints})
    rules = {source.split for source in sources}
    return {
        "path": str(store),
        "kind": record.kind,
        "complete": record.complete,
        "synthetic": record.synthetic,
        "samples": record.length,
        "splits": record.counts,
        "split_by": [{"unverified": "order (split unverified)"}.get(r, r) for r in sorted(rules)],
        "split_cuts": record.split_cuts and [str(cut) for cut in record.split_cuts],
        "channels": {
            name: f"({e.unit}, {e.size_px} px)"
            if (e := record.encodings.get(name))
            else channel(name).unit
            for name in record.channels
        },
        "cadence_minutes": record.cadence_s / 60 or None,
        "sources": sum(any(source.counts.values()) for source in sources),
        "training_days": f"{len(days)}, {days[0]} to {days[-1]}" if days else None,
        "sources_lacking": dict(Counter(name for s in sources for name in s.missing_channels)),
        "skipped": record.skipped,
        "repaired": record.repaired,
        "fingerprint": record.fingerprint,
        "format_version": record.format_version,
    }


def _describe_model(folder: Path) -> dict[str, Any]:
    from allsky.models.folder import weightless_model

    card = read_card(folder)
    parameters = sum(parameter.numel() for parameter in weightless_model(card).parameters())
    summary = {"path": str(folder), "kind": "model", "parameters": parameters}
    if card.frames:
        summary["tasks"] = [task.name for task in card.frames.tasks]
    return summary | card.model_dump(mode="json")


def _describe_scans(scans: list[Scan]) -> dict[str, Any]:
    from allsky.sources.abi import AbiReader

    reader = AbiReader(scans[0])
    centre = reader.locate(np.array([reader.height / 2]), np.array([reader.width / 2]))
    return {
        "kind": "ABI L1b",
        "synthetic": reader.synthetic,
        "scans": len(scans),
        "first_scan": scans[0].id,
        "time": f"{scans[0].time} UTC",
        "size_km": [reader.height, reader.width],
        "centre_degrees": {name: round(float(value[0]), 2) for name, value in centre.items()},
        "channels": {name: channel(name).unit for name in ABI if name in scans[0].files},
        "scans_lacking": dict(Counter(name for scan in scans for name in scan.missing_channels)),
    }


def _scan_picture(scan: Scan) -> Picture:
    from allsky.sources.abi import AbiReader

    reader = AbiReader(scan)
    names = [ABI[place] for place in _PLOTTED_PLACES if ABI[place] in scan.files]
    strips = [
        Strip(name, channel(name).unit, {"": reader.read(name, 0, reader.height)})
        for name in names or list(scan.files)[:1]
    ]
    return Picture(scan.id, strips)


def _describe_chip_file(file: Path) -> tuple[dict[str, Any], Picture]:
    count, first = 0, np.empty((0, len(MODIS), CHIP_PX, CHIP_PX))
    for block in read_chips(file):
        first, count = first if count else block[:_PLOTTED_CHIPS], count + len(block)
    if not count:
        raise UserError(f"{file} holds no chips.")
    captions = [f"chip {number}" for number in range(len(first))]
    description = {"path": str(file), "kind": "MODIS chips", "samples": count}
    return description, _chip_picture(file.name, MODIS, first, captions)


def _describe_frames(file: Path) -> tuple[dict[str, Any], Picture]:
    from allsky.sources.netcdf_frames import find_fields, read_rows

    fields = find_fields(file)
    times, grid = fields[0].times, fields[0].grid
    description = {
        "path": str(file),
        "kind": "NetCDF frames",
        "synthetic": fields[0].synthetic,
        "variables": {field.name: f"({field.unit})" for field in fields},
        "times": f"{len(times)}, {times.min()} to {times.max()}",
        "size_px": [grid.height, grid.width],
    }
    strips = [
        Strip(f.name, f.unit, {str(f.times[0]): read_rows(f, [0], 0, f.grid.height)[0]})
        for f in fields[:4]
    ]
    return description, Picture(file.name, strips)


def _store_picture(store: Path) -> Picture:
    from allsky.store.arrays import StoreReader

    record = read_record(store)
    if not record.length:
        raise UserError(f"{store} has no samples to draw yet.")
    if record.kind == "events":
        return _event_picture(StoreReader(store), record)
    rows = np.sort(fixed_rows(0, min(_PLOTTED_CHIPS, record.length), record.length).index)
    chips = unpack(StoreReader(store).read("chips", rows))
    return _chip_picture(store.name, record.channels, chips, [f"chip {row}" for row in rows])


def _event_picture(reader: "StoreReader", record: StoreRecord) -> Picture:
    """For each channel, the most varied of a few events, from its first frame to its last."""
    strips = []
    for name, encoding in record.encodings.items():
        minutes = reader.read(minutes_of(name), slice(record.length))
        having = np.flatnonzero(np.isfinite(minutes).any(axis=1))
        films = []
        for row in having[fixed_rows(0, min(len(having), 16), len(having)).index]:
            present = np.flatnonzero(np.isfinite(minutes[row]))
            frames = np.unique(present[np.linspace(0, len(present) - 1, 5).astype(int)])
            captions = [f"event {row}, {minutes[row, frame]:+g} min" for frame in frames]
            images = unpack(reader.read(name, (int(row), frames)), encoding)
            films.append((np.nanstd(images), dict(zip(captions, images, strict=True))))
        if films:
            strips.append(Strip(name, encoding.unit, max(films, key=lambda film: film[0])[1]))
    return Picture(reader.path.name, strips)


def _chip_picture(
    name: str, channels: tuple[str, ...], chips: np.ndarray, captions: list[str]
) -> Picture:
    strips = [
        Strip(channels[n], channel(channels[n]).unit, dict(zip(captions, chips[:, n], strict=True)))
        for n in _PLOTTED_PLACES
    ]
    return Picture(name, strips)
