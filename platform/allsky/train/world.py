"""This process's place among the workers."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from allsky.errors import UserError
from allsky.train.events import Pulse

T = TypeVar("T")


def local_device(wanted: str = "auto") -> torch.device:
    """This machine's accelerator, of whatever make, or else its CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if wanted == "gpu" and accelerator is None:
        raise UserError("cluster.device is gpu, and PyTorch finds none here. Set it to auto.")
    return torch.device("cpu") if wanted == "cpu" or accelerator is None else accelerator


@dataclass(frozen=True)
class World:
    """A lone process is a world of one, whose collectives do nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """How many of the workers are on this machine."""
    hosts: dist.ProcessGroup | None = None
    """The same ranks over their CPUs, through which they agree without waiting for a GPU."""
    pulse: Pulse = field(default_factory=Pulse)

    def sum(self, values: Tensor) -> Tensor:
        """Add up over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def min(self, value: int) -> int:
        return self._reduce([value], dist.ReduceOp.MIN)[0]

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has it."""
        return [bool(flag) for flag in self._reduce(list(flags), dist.ReduceOp.MAX)]

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            self.pulse.beat("waiting for the others")
            dist.all_gather_object(values, value, self.hosts)
        return values

    def barrier(self) -> None:
        self.min(0)

    def _reduce(self, values: list[int], operation: Any) -> list[int]:
        if self.size == 1:
            return [int(value) for value in values]
        self.pulse.beat("waiting for the others")
        dist.all_reduce(tensor := torch.tensor(values, dtype=torch.int64), operation, self.hosts)
        return tensor.tolist()
