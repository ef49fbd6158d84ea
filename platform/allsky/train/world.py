"""This process's place among the workers."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch import distributed as dist

from allsky.errors import UserError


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

    def sum(self, values: Tensor) -> Tensor:
        """Add up over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def min(self, value: int) -> int:
        values = torch.tensor(value, device=self.device)
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)

    def barrier(self) -> None:
        self.min(0)
