"""Float32 linear layers on a CPU, through oneDNN.

PyTorch sends them to MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships in the same
wheel, and is twice as fast there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LEAST_MULTIPLICATIONS = 1 << 21  # below this, the detour through Python costs more than it saves


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Private, but the operation that `torch.compile` itself emits for frozen CPU models.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def product(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y.T` by the fastest kernel, where no gradient is needed."""
    large = x.numel() * len(y) >= _LEAST_MULTIPLICATIONS
    return _product(x, y) if large and x.dtype == torch.float32 and _pays_on(x.device) else x @ y.T


def _pays_on(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradients[0].contiguous()
        outputs, inputs = gradient.flatten(0, -2).T, x.flatten(0, -2).T
        of_weight = None
        # The first factor is copied to make it contiguous, so it should be the smaller.
        if for_weight and len(inputs) < min(len(outputs), inputs.shape[1]):
            of_weight = _product(inputs, outputs).T.contiguous()
        elif for_weight:
            of_weight = _product(outputs, inputs)
        return (
            _product(gradient, weight.T) if for_x else None,
            of_weight,
            outputs.sum(1) if for_bias else None,
        )


class _OneDnnMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is F.linear and len(args) == 3:
            x, weight, _ = args
            if x.ndim > 1 and x.numel() * len(weight) >= _LEAST_MULTIPLICATIONS:
                return _Linear.apply(*args)
        return function(*args, **(kwargs or {}))


def fast_linear_layers(device: torch.device) -> AbstractContextManager:
    """A context in which float32 `F.linear` takes the faster kernel, where there is one."""
    return _OneDnnMode() if _pays_on(device) else nullcontext()
