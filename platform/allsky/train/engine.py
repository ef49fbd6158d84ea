"""The plain engine: one process, and PyTorch alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from allsky.train.optimizer import Optimizer
from allsky.train.pieces import whole_pieces

T = TypeVar("T")


class Autocast(nn.Module):
    """Applies any function to the model, with matrix products in the compute type.

    Weights and buffers stay float32. DeepSpeed's own bfloat16 mode would round the inputs too, in
    steps of 2 K.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        super().__init__()
        self.model = model
        self.device_type, self.compute_type = optimizer.world.device.type, optimizer.dtype

    def forward(self, function: Callable[[Any, Any], T], argument: Any) -> T:
        lowered = self.compute_type != torch.float32
        with torch.autocast(self.device_type, self.compute_type if lowered else None, lowered):
            return function(self.model, argument)


class Engine:
    """Runs forward passes, accumulates their gradients, and steps."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.optimizer, self.world = optimizer, optimizer.world
        self.module: nn.Module = Autocast(model, optimizer)
        self.replicated = True
        """Whether every rank holds the whole of the optimiser's state."""
        self._start(model)

    def _start(self, model: nn.Module) -> None:
        self.optimizer.bind(whole_pieces(model))

    def call(self, function: Callable[[Any, Any], T], argument: Any) -> T:
        """`function(model, argument)`. All ranks must call together."""
        return self.module(function, argument)

    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Add the gradient of this rank's part of the step's loss. `last`: no more follow."""
        (loss * self.optimizer.loss_scale).backward()

    def step(self, steps_done: int, rate: float) -> Tensor:
        """Update the weights, and return the gradient's norm."""
        self.optimizer.begin_step(steps_done, rate)
        self._update()
        return self.optimizer.end_step()

    def _update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
