"""What a model of frames gives for a task's row, under a saved prompt or the user's own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import torch
from pydantic import ValidationError
from torch import Tensor

from allsky.channels import DAY_ZENITH_DEGREES, REFLECTED_LIGHT
from allsky.config import describe, read_yaml
from allsky.errors import UserError, listing, unknown
from allsky.files import absolute
from allsky.inference.predict.netcdf import LEAD, variable_name
from allsky.inference.predict.product import Image, Product, Variable, cf_name
from allsky.inference.predict.series import Need, find_samples
from allsky.inference.predict.tiling import Tiling, strips
from allsky.models.card import ModelCard
from allsky.models.folder import load_model
from allsky.models.frames import FrameModel, Strategy, channels_of, resize
from allsky.models.sizes import FrameSize
from allsky.sources.ground import Coordinate
from allsky.tasks import ANY_CHANNEL, Slot, Task
from allsky.train.world import local_device

RANGE_DEVIATIONS = 10
"""A card has each channel's mean and deviation, and storms lie many deviations from the mean."""


@dataclass(frozen=True)
class Example:
    """One tile of a task's inputs and targets, from the user's files."""

    given: np.ndarray
    wanted: np.ndarray
    source: Image


def frame_task(card: ModelCard, task: str | None, has_example: bool) -> Task:
    """One of the card's rows, by default its first, or the row in a YAML file."""
    assert card.frames
    if task is None:
        return card.frames.tasks[0]
    if Path(task).suffix.lower() not in (".yaml", ".yml"):
        return card.frames.task(task)
    if not (file := absolute(task)).is_file():
        raise UserError(f"{file} does not exist.")
    if not has_example:
        raise UserError(f"The model has no prompt for {file}. Give an example: --prompt FILE.nc.")
    try:
        row = Task.model_validate({"name": cf_name(file.stem)[:60]} | read_yaml(file))
    except ValidationError as error:
        raise UserError(f"{file}: {describe(error)}") from None
    row = row.on(ANY_CHANNEL, card.channels[0]) if len(card.channels) == 1 else row
    for name in set(row.channels) - set(card.channels):
        raise unknown("channel", name, card.channels)
    return row


def _from_latest(row: Task, slots: list[Slot]) -> list[Slot]:
    latest = max(offset for _, offset in row.input_slots)
    return [(name, offset - latest) for name, offset in slots]


def need_of(card: ModelCard, row: Task, *, example: bool = False) -> Need:
    """A query's frames, or those of an example, which are at full resolution."""
    assert card.frames and isinstance(card.architecture, FrameSize)
    return Need(
        slots=_from_latest(row, row.input_slots + row.target_slots * example),
        units=dict(zip(card.channels, card.units, strict=True)),
        frames=card.frames,
        image_px=card.architecture.image_px,
        coarsen=1 if example else row.coarsen,
    )


def at_time(images: list[Image], at: str, cadence_s: int, option: str) -> list[Image]:
    """For each piece of ground, the image nearest to a time, or else the latest."""
    if at.lower() == "latest":
        return _last_of_each(sorted(images, key=_time))
    try:
        wanted = pd.to_datetime(at, utc=True, format="ISO8601").tz_localize(None).to_datetime64()
    except ValueError:
        raise UserError(f"{option} takes `latest` or a time like 2016-07-11T22:00.") from None
    near = [i for i in images if 2 * abs(i.time - wanted) < np.timedelta64(cadence_s, "s")]
    if not near:
        raise UserError(
            f"{option} {at}: the task's frames are not all there at that time. They are at times "
            f"from {min(map(_time, images))} to {max(map(_time, images))} UTC."
        )
    return _last_of_each(sorted(near, key=lambda image: -abs(image.time - wanted)))


def _last_of_each(images: list[Image]) -> list[Image]:
    return list({image.ground.key: image for image in images}.values())


def _time(image: Image) -> np.datetime64:
    return image.time


def find_example(
    card: ModelCard, row: Task, path: str, at: str | None, renamed: Mapping[str, str]
) -> Example:
    """The tile with the most going on, at the time named or else at the first that will do."""
    if not absolute(path).exists():
        raise UserError(
            f"--prompt takes one of {listing(get_args(Strategy))}, or a file with an example of "
            f"the task. {path} does not exist."
        )
    need = need_of(card, row, example=True)
    images, tile_px = find_samples(path, need, renamed)
    image = min(
        at_time(images, at, need.frames.cadence_s, "--prompt-at") if at else images, key=_time
    )
    down, across = (Tiling(side, tile_px, tile_px, 0) for side in image.ground.shape)
    with image.open() as pixels:
        tiles = (
            strip[..., left : left + tile_px]
            for strip in strips(pixels.read, down, across, range(len(down)))
            for left in across.starts
        )
        best = max(tiles, key=_variety)
    if not _variety(best):
        raise UserError(
            f"{path} is flat or missing at {image.time}, so it shows no task. Choose another "
            "time with --prompt-at."
        )
    return Example(best[: len(row.input_slots)].copy(), best[len(row.input_slots) :].copy(), image)


def _variety(tile: np.ndarray) -> float:
    """The geometric mean of its frames' deviations, which no unit sways, times its coverage."""
    if not (whole := np.isfinite(tile).all(axis=0)).any():
        return 0.0
    return float(whole.mean() * np.prod(tile[:, whole].std(axis=1, dtype=float) ** (1 / len(tile))))


def _load(
    folder: Path, row: Task, prompt: Example | Strategy, out_px: int
) -> Callable[[Tensor], Tensor]:
    model = load_model(folder).to(local_device())
    assert isinstance(model, FrameModel)
    sized = partial(resize, resampling=model.frames.resampling)

    def as_in_training(inputs: Tensor) -> Tensor:
        return sized(sized(inputs, max(1, model.image_px // row.coarsen)), model.image_px)

    if isinstance(prompt, Example):
        given = as_in_training(torch.tensor(prompt.given)[None])
        channels = channels_of(row.input_slots), channels_of(row.target_slots)
        answer = model.with_prompt((given, prompt.wanted), channels=channels)
    else:
        answer = model.with_prompt(task=row.name, strategy=prompt)
    return lambda tiles: sized(answer(as_in_training(tiles.to(model.device))), out_px)


def frame_product(
    folder: Path, card: ModelCard, row: Task, prompt: Example | Strategy, tile_px: int
) -> Product:
    assert card.frames
    inputs, out_px = channels_of(row.input_slots), tile_px * row.coarsen
    scalings = (
        (card.scaling.offset[place], RANGE_DEVIATIONS * card.scaling.scale[place])
        for place in map(card.channels.index, inputs)
    )
    by_day = any(name in REFLECTED_LIGHT for name in row.channels)
    if isinstance(prompt, Example):
        told = f"an example from {prompt.source.id} at {prompt.source.time}"
    else:
        told = f"saved: {prompt}"
    return Product(
        task=row.name,
        load=partial(_load, folder, row, prompt, out_px),
        tile_px=tile_px,
        out_px=out_px,
        variables=_variables(card, row),
        inputs=tuple(inputs),
        usual_values=tuple((mean - reach, mean + reach) for mean, reach in scalings),
        solar_zenith=(0, DAY_ZENITH_DEGREES) if by_day else card.solar_zenith,
        attributes={"task_row": row.model_dump_json(), "prompt": told},
    )


def _variables(card: ModelCard, row: Task) -> tuple[Variable, ...]:
    """One for each target channel. Channels with the same leads share an axis."""
    assert card.frames
    slots = _from_latest(row, row.target_slots)
    leads = {name: tuple(at for own, at in slots if own == name) for name in row.targets}
    variables = []
    for name, offsets in leads.items():
        axis = "lead" if len(set(leads.values())) == 1 else f"lead_{cf_name(name)}"
        lead = Coordinate(axis, axis, np.array(offsets) * card.frames.cadence_s / 60, LEAD)
        first, unit = slots.index((name, offsets[0])), card.units[card.channels.index(name)]
        variables.append(
            Variable(
                variable_name(name),
                {"long_name": f"predicted {name}"} | ({"units": unit} if unit else {}),
                range(first, first + len(offsets)),
                (lead,) if any(offset for _, offset in slots) else (),
            )
        )
    return tuple(variables)
