"""What every model of frames does around its network: units, sizes, gaps and saved prompts."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allsky.errors import UserError, listing
from allsky.models.card import ModelCard
from allsky.models.kernels import fast_linear_layers
from allsky.models.sizes import FrameSize
from allsky.tasks import Slot

Strategy = Literal["bank", "random", "searched"]
Network = Callable[[Tensor], Tensor]
"""From standardised inputs (B, frames, y, x), with NaN for gaps, to standardised targets."""


def resize(images: Tensor, size_px: int, resampling: str) -> Tensor:
    """As OpenCV does, without antialiasing. What touches a NaN becomes NaN."""
    if images.shape[-2:] == (size_px, size_px):
        return images
    return F.interpolate(images, (size_px, size_px), mode=resampling)


def channel_scaling(card: ModelCard, channels: Sequence[str], device: Any) -> tuple[Tensor, Tensor]:
    """The offset and scale of each frame, shaped (frames, 1, 1)."""
    if absent := [name for name in channels if name not in card.channels]:
        raise UserError(f"The model knows {listing(card.channels)}, and not {listing(absent)}.")
    places = [card.channels.index(name) for name in channels]
    rows = [[card.scaling.offset[n] for n in places], [card.scaling.scale[n] for n in places]]
    offset, scale = torch.tensor(rows).to(device, non_blocking=True)[:, :, None, None]
    return offset, scale


def channels_of(slots: Sequence[Slot]) -> list[str]:
    return [name for name, _ in slots]


def prompt_name(task: str, strategy: str, side: str) -> str:
    """The key of saved prompts, which are (prompt, frames, y, x), standardised."""
    return f"{task}/{strategy}/{side}"


class FrameModel(nn.Module):
    """Subclasses that take prompts give `network`. Users call `predict`."""

    takes_prompts = True
    max_inputs: int
    max_targets: int

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        assert card.frames and isinstance(card.architecture, FrameSize)
        self.card, self.frames, self.image_px = card, card.frames, card.architecture.image_px
        self.prompts: dict[str, Tensor] = {}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def network(self, given: Tensor, wanted: Tensor) -> Network:
        """The function that a standardised prompt, (1, frames, y, x) twice, asks for."""
        return self

    def saved_prompts(self, task: str, strategy: Strategy) -> tuple[Tensor, Tensor]:
        """The inputs and targets of the training samples that were saved for a task."""
        kept = "random" if strategy == "random" else "bank"
        given, wanted = (
            self.prompts[prompt_name(task, kept, side)].to(self.device, torch.float32)
            for side in ("given", "wanted")
        )
        return given, wanted

    def saved_network(self, task: str, strategy: Strategy = "bank", number: int = 0) -> Network:
        """The function for a task under a saved prompt, or for each query under the nearest."""
        given, wanted = self.saved_prompts(task, strategy)
        if strategy != "searched":
            return self.network(given[number, None], wanted[number, None])

        def with_nearest(query: Tensor) -> Tensor:
            distances = torch.cdist(query.nan_to_num().flatten(1), given.nan_to_num().flatten(1))
            nearest = distances.argmin(dim=1)
            outputs = query.new_empty(len(query), *wanted.shape[1:])
            for n in nearest.unique().tolist():
                outputs[nearest == n] = self.network(given[n, None], wanted[n, None])(
                    query[nearest == n]
                )
            return outputs

        return with_nearest

    def predict(self, query: Any, **how: Any) -> Tensor:
        """Targets for a query, in physical units: `with_prompt(**how)(query)`."""
        return self.with_prompt(**how)(query)

    @torch.no_grad()
    def with_prompt(
        self,
        prompt: tuple[Any, Any] | None = None,
        task: str | None = None,
        strategy: Strategy = "bank",
        channels: tuple[Sequence[str], Sequence[str]] = ((), ()),
    ) -> Callable[[Any], Tensor]:
        """A function from queries to targets, with the prompt worked through once.

        A query is (B, frames, y, x), or one sample of that, in physical units with NaN for gaps.
        It is resized to the model's size, so give a super-resolution its coarse image. The result
        is at the model's size, and NaN wherever an input is.

        prompt: an example's inputs and targets, each (frames, y, x), of any task.
        task: one of the card's. Alone, it picks a saved prompt by `strategy`.
        channels: the channel of each input and each target of `prompt`, unless `task` gives them.
            Without either, a model of several channels takes its scaling from the example.
        """
        if prompt is None and task is None and len(self.frames.tasks) == 1:
            task = self.frames.tasks[0].name
        if prompt is None and task is None:
            names = listing(row.name for row in self.frames.tasks)
            raise UserError(f"Give prompt=(given, wanted), or a task: one of {names}.")
        if prompt is not None and not self.takes_prompts:
            raise UserError("This model does one task, and takes no prompt.")
        row = self.frames.task(task) if task else None
        slots = (
            [channels_of(row.input_slots), channels_of(row.target_slots)]
            if row
            else [list(names) for names in channels]
        )

        if prompt is None:
            scalings = [channel_scaling(self.card, names, self.device) for names in slots]
            network = self.saved_network(str(task), strategy)
        else:
            pair = [
                self._images(side, len(names)) for side, names in zip(prompt, slots, strict=True)
            ]
            if (
                len(pair[0]) > 1
                or pair[0].shape[1] > self.max_inputs
                or pair[1].shape[1] > self.max_targets
            ):
                raise UserError(
                    f"A prompt is one example, of at most {self.max_inputs} input frames and "
                    f"{self.max_targets} targets."
                )
            scalings = [self._scaling(*each) for each in zip(pair, slots, strict=True)]
            given, wanted = (
                (x - low) / span for x, (low, span) in zip(pair, scalings, strict=True)
            )
            network = self.network(given, wanted)
        (input_offset, input_scale), (target_offset, target_scale) = scalings

        @torch.no_grad()
        def answer(query: Any) -> Tensor:
            inputs = self._images(query, len(input_offset))
            with fast_linear_layers(self.device):
                outputs = network((inputs - input_offset) / input_scale)
            outputs = outputs * target_scale + target_offset
            outputs = outputs.masked_fill(inputs.isnan().any(dim=1, keepdim=True), torch.nan)
            return outputs if np.ndim(query) == 4 else outputs[0]

        return answer

    def _scaling(self, images: Tensor, channels: list[str]) -> tuple[Tensor, Tensor]:
        if channels or len(self.card.channels) == 1:
            channels = channels or [self.card.channels[0]] * images.shape[1]
            return channel_scaling(self.card, channels, self.device)
        mean = images.nanmean()
        deviation = (images - mean).square().nanmean().sqrt()
        if not deviation > 0:
            raise UserError("The prompt is flat, so it shows no scale. Name its `channels`.")
        return mean.expand(images.shape[1], 1, 1), deviation.expand(images.shape[1], 1, 1)

    def _images(self, images: Any, frames: int) -> Tensor:
        """(B, frames, y, x) at the model's size. With `frames` 0, any number will do."""
        given = (
            images
            if isinstance(images, Tensor)
            else torch.tensor(np.ma.filled(np.ma.array(images, "f4", copy=True), np.nan))
        )
        batch = given.to(self.device, torch.float32)[(None,) * max(0, 4 - given.ndim)]
        largest_px = max(self.image_px, *self.frames.native_px.values())
        square = batch.ndim == 4 and 1 < batch.shape[2] == batch.shape[3] <= largest_px
        if not square or frames not in (0, batch.shape[1]):
            raise UserError(
                f"Got images of shape {tuple(given.shape)}. Give (batch, {frames or 'frames'}"
                f", y, x), square, and one tile of at most {largest_px} pixels a side."
            )
        return resize(batch, self.image_px, self.frames.resampling)
