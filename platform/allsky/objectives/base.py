"""What the loop asks of an objective."""

from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from allsky.pictures import Picture
from allsky.schedule import Batch

_OWN_STREAM_FROM_BYTES = 1 << 20


class Example(Protocol):
    """A batch, decoded and augmented on the device."""

    @property
    def task(self) -> str:
        """Validation reports and draws each task apart. The model never sees this."""

    @property
    def count(self) -> Tensor:
        """How many values its loss sums over. It is known before the model runs."""


class Objective(Protocol):
    """Turns a model and a batch into a sum of losses, which the loop divides by a global count."""

    def example(self, batch: Batch, device: torch.device, *, training: bool) -> Example: ...

    def loss_sum(self, model: Any, example: Any) -> Tensor: ...

    def picture(self, model: Any, example: Any) -> Picture: ...

    def prompts(self, feed: Any) -> dict[str, Tensor]:
        """The example prompts that are saved with the model, if it takes any."""
        return {}


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without making the host wait or holding up earlier work."""
    if device.type == "cpu":
        return torch.tensor(array)
    pinned = torch.tensor(array).pin_memory()
    if pinned.nbytes < _OWN_STREAM_FROM_BYTES:
        return pinned.to(device, non_blocking=True)
    computing = torch.accelerator.current_stream(device)
    copying = _copy_stream(device)
    with copying:
        tensor = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    tensor.record_stream(computing)  # or its memory could be reused while it is still being read
    return tensor


@cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
