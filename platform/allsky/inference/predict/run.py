"""Doing planned work into one NetCDF file, and saying what came of it."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np

from allsky import __version__
from allsky.errors import UserError, listing
from allsky.files import require_absent, staged
from allsky.inference.predict.netcdf import GroupWriter, size_bytes
from allsky.inference.predict.product import Image, Quality, cf_name
from allsky.inference.predict.request import Work
from allsky.maps import FlatMap, serial_map
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE, SYNTHETIC_LABEL

MAX_GROUPS = 1000
"""The NetCDF library takes longer over each group than over the last."""


def write_prediction(
    work: Work,
    file: Path,
    flat_map: FlatMap = serial_map,
    workers: int = 0,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Write the whole file or none. Each piece of ground gets a group, if there are several."""
    mapper, product, groups = work.mapper, work.mapper.product, _by_ground(work)
    grounds = [mapper.ground(images[0]) for images in groups]
    sizes = (size_bytes(g, len(i), product.variables) for g, i in zip(grounds, groups, strict=True))
    _require_room(file, sum(sizes))
    names = list(_group_names(groups)) if len(groups) > 1 else []
    total = sum(map(mapper.tile_count, work.images))
    counts, gaps = Counter[str](), np.zeros(len(product.inputs), int)

    with staged(file) as draft:
        with netCDF4.Dataset(draft, "w") as dataset:
            dataset.set_fill_off()  # or all of the file would be written twice
            places: dict[Image, tuple[GroupWriter, int]] = {}
            for number, (images, ground) in enumerate(zip(groups, grounds, strict=True)):
                group = dataset.createGroup(names[number]) if names else dataset
                writer = GroupWriter(group, ground, [i.time for i in images], product.variables)
                places |= {image: (writer, time) for time, image in enumerate(images)}
                files = dict.fromkeys(Path(str(f)).name for image in images for f in image.files)
                group.input_files = listing(files, most=64)
            for image, piece in mapper.pieces(groups, flat_map, workers):
                writer, time = places[image]
                quality = writer.write(time, piece)
                counts.update(outputs=quality.size, tiles=piece.tiles, tiles_run=piece.tiles_run)
                counts.update({_word(f): np.count_nonzero(quality & f.value) for f in Quality})
                gaps += piece.gaps
                on_progress(counts["tiles"], total)
            flagged = {
                w: int(counts[w]) / counts["outputs"] for w in map(_word, Quality) if counts[w]
            }
            notes = work.notes + _notes(work, flagged, gaps, len(names))
            dataset.setncatts(_attributes(work, notes))
        require_absent(file)  # another process may have written it meanwhile

    times = [image.time for image in work.images]
    return {
        "file": str(file),
        "model": work.card.name,
        "task": product.task,
        "variables": [variable.name for variable in product.variables],
        "groups": names,
        "predictions": len(times),
        "first_time": str(min(times)),
        "last_time": str(max(times)),
        "tiles": counts["tiles_run"],
        "flagged": flagged,
        "synthetic": _is_synthetic(work),
        "notes": notes,
    }


def _word(flag: Quality) -> str:
    return str(flag.name).lower()


def _is_synthetic(work: Work) -> bool:
    return work.card.synthetic or any(image.synthetic for image in work.images)


def _by_ground(work: Work) -> list[list[Image]]:
    samples = {image.ground.key: image for image in work.images}
    if len(samples) > MAX_GROUPS:
        raise UserError(
            f"The input covers {len(samples):,} different pieces of ground, and one file holds "
            f"{MAX_GROUPS:,}. Give fewer files at a time, or choose SEVIR's events with --event."
        )
    outputs = {key: work.mapper.ground(image).key for key, image in samples.items()}
    groups = defaultdict(list)
    for image in sorted(work.images, key=lambda image: image.time):
        groups[outputs[image.ground.key]].append(image)
    return list(groups.values())


def _group_names(groups: Sequence[Sequence[Image]]) -> Iterator[str]:
    used = Counter[str]()
    for name in (cf_name(images[0].id) for images in groups):
        used[name] += 1
        yield name if used[name] == 1 else f"{name}-{used[name]}"


def _require_room(file: Path, needed_bytes: int) -> None:
    folder = next(parent for parent in file.parents if parent.exists())
    if needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise UserError(
            f"{file} would take {needed_bytes / 2**30:,.1f} GiB, and its disk has "
            f"{free_bytes / 2**30:,.1f}. Give fewer files at a time, or choose another --out."
        )


def _notes(work: Work, flagged: dict[str, float], gaps: np.ndarray, groups: int) -> list[str]:
    product, notes = work.mapper.product, []
    if share := flagged.get(_word(Quality.SUN_OUT_OF_RANGE)):
        assert product.solar_zenith
        low, high = product.solar_zenith
        notes.append(
            f"In {100 * share:.3g}% of the output, the solar zenith is outside the "
            f"{low:.0f}–{high:.0f}° that the model trained on."
        )
    if flagged.get(_word(Quality.LINE_UNLIKE_TRAINING)):
        notes.append(
            "This model cannot see the line, and takes it to run as CloudSat's track does."
        )
    if flagged.get(_word(Quality.MISSING)) == 1:
        notes.append("All of the output is missing.")
    gappy = [
        name for name, count in zip(product.inputs, gaps, strict=True) if count > 2 * min(gaps)
    ]
    gappy = [name for name in gappy if name not in product.optional]
    if gappy and not work.card.frames and flagged.get(_word(Quality.MISSING), 0) > 0.01:
        notes.append(
            "Some pixels lack only some bands. To predict there anyway, add --allow-missing "
            f"{','.join(gappy)}."
        )
    if groups:
        notes.append(f"Each of {groups} pieces of ground is a group: use xarray.open_datatree.")
    return notes


def _attributes(work: Work, notes: list[str]) -> dict[str, Any]:
    card, product = work.card, work.mapper.product
    attributes = {
        "Conventions": "CF-1.10",
        "title": f"{product.task}, by the model {card.name}",
        "source": f"allsky {__version__}",
        "model": card.name,
        "model_origin": card.origin,
        "model_step": card.step,
        "model_data_fingerprint": card.data_fingerprint,
        "task": product.task,
        "tile_px": product.tile_px,
        "tile_overlap": work.mapper.overlap,
        "trained_solar_zenith": product.solar_zenith,
        "comment": " ".join(notes) or None,
        SYNTHETIC_ATTRIBUTE: SYNTHETIC_LABEL if _is_synthetic(work) else None,
    } | product.attributes
    return {name: value for name, value in attributes.items() if value is not None}
