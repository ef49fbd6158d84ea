"""The plain engine: one process, and PyTorch alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from allsky.models.kernels import fast_linear_layers
from allsky.train.hardware import Fit
from allsky.train.optimizer import Optimizer
from allsky.train.pieces import whole_pieces

T = TypeVar("T")


class Caller(nn.Module):
    """Applies any function to the model, with matrix products in the compute type.

    Weights and buffers stay float32. DeepSpeed's own bfloat16 mode would round the inputs too, in
    steps of 2 K.
    """

    def __init__(self, model: nn.Module, fit: Fit, device: torch.device) -> None:
        super().__init__()
        self.model, self.fit, self.device = model, fit, device

    def forward(self, function: Callable[[Any, Any], T], argument: Any) -> T:
        dtype = self.fit.compute_type
        if dtype != torch.float32:
            kernels: AbstractContextManager = torch.autocast(self.device.type, dtype)
        elif self.fit.compiled or self.fit.recomputed_blocks:
            kernels = nullcontext()  # both replay blocks outside this call, with PyTorch's own
        else:
            kernels = fast_linear_layers(self.device)
        with kernels:
            return function(self.model, argument)


class Engine:
    """Runs forward passes, accumulates their gradients, and steps."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, fit: Fit) -> None:
        self.optimizer, self.world = optimizer, optimizer.world
        fit.apply(model)
        self.module: nn.Module = Caller(model, fit, self.world.device)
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
