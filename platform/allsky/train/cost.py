"""What a job's model costs, counted on tensors that have shapes and no values."""

import math
import statistics
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from allsky.models.card import ModelCard
from allsky.models.folder import new_model, weightless_model
from allsky.schedule import Batch, mix, select

if TYPE_CHECKING:
    from allsky.train.job import Job

# What a batch shares, such as its prompt, is under 2% of the work at this size.
_MOST_COUNTED_SAMPLES = 64
_MOST_COUNTED_TASKS = 16


def _attention_flops(query: Tensor, key: Tensor, *_: Any) -> int:
    return 4 * query.numel() * key.shape[-2]


# The CPU kernels that PyTorch's counter lacks. The backward pass gets no credit for the logits that
# it computes again.
_MORE_FORMULAS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention_flops,
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, *a: 2 * _attention_flops(*a),
    "_linear_pointwise": lambda x, weight, *_: 2 * x.numel() * len(weight),
}


def parameter_counts(card: ModelCard) -> tuple[int, int]:
    """All parameters, and those outside top-level modules named `head` or `head_…`."""
    counts = {name: p.numel() for name, p in weightless_model(card).named_parameters()}
    total = sum(counts.values())
    return total, total - sum(
        n for name, n in counts.items() if name.startswith(("head.", "head_"))
    )


def training_flops_per_sample(job: "Job") -> float:
    """Of the forward and backward passes, averaged over tasks, with nothing recomputed.

    Matrix products, convolutions and attention count, at two FLOPs a multiplication.
    """
    samples = min(samples_per_task(job), _MOST_COUNTED_SAMPLES)
    traces = [trace_pass(job, batch) for batch in task_batches(job, samples)]
    return statistics.mean(trace.flops for trace in traces) / samples


def samples_per_task(job: "Job") -> int:
    """How many samples each of a step's batches has, over all workers."""
    return job.train.batch_size // len(job.feed.training(0, 0, job.train.batch_size))


def task_batches(job: "Job", samples: int) -> list[Batch]:
    """A batch of each task, of which only two samples are read."""
    tasks = min(len(job.card.frames.tasks), _MOST_COUNTED_TASKS) if job.card.frames else 1
    ranks = math.ceil(samples_per_task(job) / 2)
    batches: list[Batch] = []
    for step in range(tasks):
        if len(batches) < tasks:
            batches += job.feed.training(step, 0, ranks)
    places = np.arange(samples)
    return [select(batch, places % 2) | {"key": mix(places)} for batch in batches[:tasks]]


@dataclass(frozen=True)
class Layout:
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        spans = (n for n, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(spans) * self.dtype.itemsize


@dataclass(frozen=True)
class Operation:
    """One call of a kernel, with a `Layout` for each tensor and a tuple for each list."""

    kernel: Any
    arguments: tuple
    keywords: tuple[tuple[str, Any], ...]
    flops: int
    bytes: int
    """Of its inputs and outputs."""


class Trace(TorchDispatchMode):
    """Counts the operations that run within it, and the memory that their results hold."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[Operation] = Counter()
        self._changes: list[tuple[int, int]] = []
        self._live: dict[int, int] = {}

    @property
    def flops(self) -> int:
        return sum(operation.flops * calls for operation, calls in self.operations.items())

    @property
    def peak_bytes(self) -> int:
        return int(np.cumsum([0, *(change for _, change in self._changes)]).max())

    def leave_out(self, tensors: list[Tensor]) -> None:
        """Count no memory for these, which must still be alive."""
        left = {self._live.get(id(tensor.untyped_storage())) for tensor in tensors}
        self._changes = [(number, change) for number, change in self._changes if number not in left]

    def __torch_dispatch__(
        self, kernel: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = kernel(*args, **kwargs)
        if kernel.namespace == "prim":
            return result
        inputs, outputs = _tensors(args), _tensors(result)
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = len(self._changes)
                self._changes.append((len(self._changes), storage.nbytes()))
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())

        flops = 0
        if formula := _MORE_FORMULAS.get(kernel.overloadpacket.__name__):
            flops = formula(*args)
        elif formula := flop_registry.get(kernel.overloadpacket):
            flops = formula(*args, **kwargs, out_val=result)
        moved = 0 if kernel.is_view else sum(_described(t).bytes for t in inputs + outputs)
        keywords = _described(list(kwargs.items()))
        self.operations[Operation(kernel, _described(args), keywords, flops, moved)] += 1
        return result

    def _free(self, storage_id: int, size_bytes: int) -> None:
        self._changes.append((self._live.pop(storage_id), -size_bytes))


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _described(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, Tensor):
        return Layout(tuple(value.shape), value.stride(), value.dtype)
    return value


@contextmanager
def valueless_model(card: ModelCard) -> Iterator[nn.Module]:
    """The model, in a context where tensors take no memory and yet choose a CPU's kernels."""
    model = weightless_model(card)
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield model.to_empty(device="cpu")


def trace_pass(
    job: "Job", batch: Batch, kernels: Callable[[], AbstractContextManager] = nullcontext
) -> Trace:
    """Decoding a batch, and its forward and backward pass, leaving out the gradients' memory."""

    def traced(model: nn.Module) -> Trace:
        with torch.enable_grad(), Trace() as trace:
            example = job.objective.example(batch, torch.device("cpu"), training=True)
            with kernels():
                loss = job.objective.loss_sum(model, example)
            loss.backward()
        trace.leave_out([p.grad for p in model.parameters() if p.grad is not None])
        return trace

    try:
        with valueless_model(job.card) as model:
            return traced(model)
    except RuntimeError:
        # A user's model may look at values, as `.item()` and boolean indexing do.
        if job.card.architecture.kind != "custom":
            raise
    with torch.random.fork_rng(devices=[]):
        return traced(new_model(job.card))
