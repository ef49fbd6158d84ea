"""Summing the scores of a model of frames, and of its baselines, over samples of one task."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from allsky.channels import DAY_ZENITH_DEGREES, REFLECTED_LIGHT, thresholds
from allsky.inference.task_baselines import Method, baselines
from allsky.metrics.fields import PerImage, Pooled
from allsky.models.card import ModelCard
from allsky.models.folder import load_model
from allsky.models.frames import FrameModel, Strategy, channels_of
from allsky.models.kernels import fast_linear_layers
from allsky.objectives.frames import FrameDecoder
from allsky.schedule import fixed_rows
from allsky.store import splits
from allsky.store.arrays import StoreReader
from allsky.store.layout import EVENT_COORDINATES
from allsky.store.record import Split, StoreRecord
from allsky.store.windows import Windows
from allsky.tasks import Task
from allsky.train.world import local_device

Protocol = Literal["pooled", "paper"]
SPREAD_SAMPLES = 128


@dataclass(frozen=True)
class Sums:
    """What one batch adds."""

    task: str
    events: np.ndarray
    left_out: int
    by_method: dict[tuple[str, str], np.ndarray]
    """By method and target channel, (sample, day or night, lead, statistic)."""
    spread: np.ndarray | None
    """For the first samples, (sample, prompt, 2): squared error and pixels under each prompt."""


@dataclass(frozen=True)
class TaskScorer:
    """It is small, and can be sent to other processes."""

    model_folder: Path
    card: ModelCard
    reader: StoreReader
    record: StoreRecord
    split: Split
    protocol: Protocol
    strategy: Strategy
    batch_size: int
    with_baselines: bool = True
    with_spread: bool = True

    @cached_property
    def model(self) -> FrameModel:
        model = load_model(self.model_folder).to(local_device())
        assert isinstance(model, FrameModel)
        return model

    def windows(self, task: Task) -> Windows:
        return Windows(self.reader, task, self.split, self.record.counts[self.split])

    def scoring(self, channel: str) -> Pooled | PerImage:
        assert self.card.frames
        place = self.card.channels.index(channel)
        levels = thresholds(
            channel, self.card.units[place], self.card.frames.thresholds.get(channel)
        )
        if self.protocol == "paper":
            return PerImage(levels.levels, self.card.scaling.scale[place])
        return Pooled(levels)

    def _methods(self, task: Task) -> dict[str, Method]:
        model = self.model
        methods = {"model": model.saved_network(task.name, self.strategy)}
        twins = [
            other
            for other in model.frames.tasks
            if other != task
            and (other.inputs, other.coarsen) == (task.inputs, task.coarsen)
            and channels_of(other.target_slots) == channels_of(task.target_slots)
        ]
        if twins and task in model.frames.tasks:
            methods["swapped_prompt"] = model.saved_network(twins[0].name, self.strategy)
        if not self.with_baselines:
            return methods
        examples = model.saved_prompts(task.name, "random")
        return methods | baselines(task, examples, unseen=task not in model.frames.tasks)

    @torch.no_grad()
    def sums(self, stretch: tuple[Task, range]) -> Iterator[Sums]:
        """For a stretch of a task's samples, in the scoring order."""
        (task, places), model = stretch, self.model
        windows, methods = self.windows(task), self._methods(task)
        varied = []
        if (
            self.with_spread
            and model.takes_prompts
            and places.start < SPREAD_SAMPLES
            and self.protocol == "pooled"
        ):
            prompts = range(len(model.saved_prompts(task.name, "random")[0]))
            varied = [model.saved_network(task.name, "random", number) for number in prompts]

        for start in places[:: self.batch_size]:
            stop = min(places.stop, start + self.batch_size)
            index = fixed_rows(start, stop, len(windows)).index
            rows, _ = windows.locate(index)
            coordinates = {name: self.reader.read(name, rows) for name in EVENT_COORDINATES}
            fresh = ~splits.overlaps(
                coordinates, self.card.footprints if self.split == "test" else ()
            )
            if fresh.any():
                with fast_linear_layers(model.device):
                    early = int(fresh[: max(0, SPREAD_SAMPLES - start)].sum())
                    sums = self._batch(
                        windows, index[fresh], methods, varied if early else [], early
                    )
            yield Sums(
                task.name, rows[fresh], int(np.sum(~fresh)), *(sums if fresh.any() else ({}, None))
            )

    def _batch(
        self,
        windows: Windows,
        index: np.ndarray,
        methods: dict[str, Method],
        varied: list[Method],
        early: int,
    ) -> tuple[dict[tuple[str, str], np.ndarray], np.ndarray | None]:
        task, device = windows.task, self.model.device
        decoder = FrameDecoder(self.card, self.record.encodings)
        inputs, truth = decoder.physical(windows.read(index, "query"), "query", task, device)
        offset, scale = decoder.scaling(task.input_slots, device)
        low, span = decoder.scaling(task.target_slots, device)
        # Every method is scored on the same pixels: those that have a truth, and every input.
        valid = truth.isfinite() & inputs.isfinite().all(dim=1, keepdim=True)
        inputs = (inputs - offset) / scale

        night, by_method = self._night(windows, index), {}
        lights = np.stack([~night, night], axis=1)[..., None]
        for method, function in methods.items():
            prediction = function(inputs) * span + low
            for channel in task.targets:
                own = [
                    n for n, name in enumerate(channels_of(task.target_slots)) if name == channel
                ]
                sums = self.scoring(channel).sums(prediction[:, own], truth[:, own], valid[:, own])
                by_method[method, channel] = lights[:, :, own] * sums.cpu().numpy()[:, None]

        def squared_error(function: Method) -> Tensor:
            errors = torch.where(
                valid[:early], function(inputs[:early]) * span + low - truth[:early], 0
            )
            return torch.stack(
                [errors.square().sum((1, 2, 3)), valid[:early].sum((1, 2, 3))], dim=1
            )

        spread = (
            torch.stack([squared_error(f) for f in varied], dim=1).cpu().numpy() if varied else None
        )
        return by_method, spread

    def _night(self, windows: Windows, index: np.ndarray) -> np.ndarray:
        """(sample, target). It is never night for a task without reflected light."""
        offsets = [offset for _, offset in windows.task.target_slots]
        rows, origins = windows.locate(index)
        zenith = self.reader.read("solar_zenith", (rows[:, None], origins[:, None] + offsets))
        return (zenith >= DAY_ZENITH_DEGREES) & involves_reflected_light(windows.task)


def involves_reflected_light(task: Task) -> bool:
    return any(name in REFLECTED_LIGHT for name in task.channels)
