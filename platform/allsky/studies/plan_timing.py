"""A step's time on this machine: its operations are listed by tracing, and timed one at a time."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from allsky.train.cost import Cost, Layout, Operation, Trace, repeated, trace_pass, valueless_model
from allsky.train.hardware import Fit
from allsky.train.job import Job
from allsky.train.loop import KEPT_EXAMPLES
from allsky.train.optimizer import Optimizer
from allsky.train.pieces import whole_pieces
from allsky.train.world import World

_MEASURING_S = 4.0
# Larger operations are not run, but scaled from smaller ones.
_MOST_FLOPS = 2e10
_MOST_BYTES = 5e8
# Decides only which operations are timed first.
_FLOPS_PER_BYTE = 10
# A first call also prepares the kernel, and any call may be interrupted by the garbage collector.
_ROUNDS = 3
_REPEAT_BELOW_S = 0.3
_GROUP_BYTES = 1 << 27  # more than a processor's caches hold
_CPU = torch.device("cpu")


def cpu_step_s(cost: Cost, fit: Fit, ranks: int) -> float:
    """One worker's share of a step, with all of this process's threads to itself."""
    job, share = cost.job, math.ceil(cost.task_samples / ranks)
    calls: dict[Operation, float] = defaultdict(float)

    def add(trace: Trace, times: float) -> None:
        for operation, count in trace.operations.items():
            calls[operation] += count * times

    passes = cost.batches_per_step * math.ceil(share / fit.micro_batch_size)
    samples_of_each_task = cost.batches_per_step * share / len(cost.pairs)
    for pair in cost.pairs:
        batch = repeated(pair, fit.micro_batch_size)
        trace = trace_pass(job, batch, fit)
        add(trace, samples_of_each_task / trace.samples)
        if passes > KEPT_EXAMPLES:
            with valueless_model(job.card), Trace(len(batch["key"])) as decoding:
                job.objective.example(batch, _CPU, training=True)
            add(decoding, (1 - KEPT_EXAMPLES / passes) * samples_of_each_task / decoding.samples)
    with valueless_model(job.card) as model:
        accumulation, update = _trace_update(model, job, fit)
        # One call updates all the weights, so no smaller batch makes a smaller one of its kind.
        _, smaller_update = _trace_update(nn.Linear(2048, 4096), job, fit)
    add(accumulation, passes - 1)
    add(update, 1)

    candidates = dict(calls)
    if not all(map(_affordable, calls)):
        smaller = trace_pass(job, repeated(cost.pairs[0], 2), fit)
        candidates = {**smaller.operations, **smaller_update.operations, **calls}
    timed = _time_some(candidates)
    return sum(count * _seconds(operation, timed) for operation, count in calls.items())


def matrix_tflops(device: torch.device, dtype: torch.dtype, side: int = 8192) -> float:
    """The speed of large matrix products on a device."""
    matrix, repeats = torch.randn(side, side, device=device, dtype=dtype), 10
    (matrix @ matrix)[0, 0].item()
    started_s = time.perf_counter()
    for _ in range(repeats):
        product = matrix @ matrix
    product[0, 0].item()  # waits for the device
    return repeats * 2 * side**3 / (time.perf_counter() - started_s) / 1e12


def _trace_update(model: nn.Module, job: Job, fit: Fit) -> tuple[Trace, Trace]:
    """Adding a further micro-batch's gradients, and the optimiser's step."""
    with unset_fake_temporarily():  # the optimiser reads a few values as it starts
        optimizer = Optimizer(model, job.optimizer, World(_CPU), fit.compute_type)
        optimizer.bind(whole_pieces(model))
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    with torch.no_grad(), Trace() as accumulation:
        for parameter in model.parameters():
            parameter.add_(parameter)
    with Trace() as update:
        optimizer.step()
    return accumulation, update


def _affordable(operation: Operation) -> bool:
    return operation.flops <= _MOST_FLOPS and operation.bytes <= _MOST_BYTES


def _work(operation: Operation) -> float:
    return 1 + operation.flops + _FLOPS_PER_BYTE * operation.bytes


def _time_some(calls: Mapping[Operation, float]) -> dict[Any, dict[Operation, float]]:
    """By kernel, the seconds of the operations that matter most, and one of every size of each."""
    timed: dict[Any, dict[Operation, float]] = defaultdict(dict)
    deadline_s = time.thread_time() + _MEASURING_S
    group: list[Operation] = []

    def time_group() -> None:
        for operation, seconds in _time_in_turn(group).items():
            timed[operation.kernel][operation] = seconds
        group.clear()

    for operation in sorted(filter(_affordable, calls), key=lambda op: -calls[op] * _work(op)):
        peers = timed[operation.kernel]
        if time.thread_time() < deadline_s or all(_distance(operation, p) > 2 for p in peers):
            group.append(operation)
        if sum(each.bytes for each in group) > _GROUP_BYTES:
            time_group()
    time_group()
    return timed


def _time_in_turn(operations: list[Operation]) -> dict[Operation, float]:
    """One after another and keeping the results, so that caches are as cold as in a real step.

    This thread's own clock stands still while other programs have its core.
    """
    operands = {op: _made_up((op.arguments, op.keywords), op.bytes > 0) for op in operations}
    timings: dict[Operation, list[float]] = defaultdict(list)
    for _ in range(_ROUNDS):
        results = []
        for operation, (arguments, keywords) in operands.items():
            if sum(timings[operation]) < _REPEAT_BELOW_S:
                with suppress(RuntimeError, IndexError):  # some kernels refuse made-up values
                    started_s = time.thread_time()
                    results.append(operation.kernel(*arguments, **dict(keywords)))
                    timings[operation].append(time.thread_time() - started_s)
    return {operation: min(seconds) for operation, seconds in timings.items() if seconds}


def _made_up(value: Any, filled: bool) -> Any:
    """Tensors for `Layout`s. A view reads nothing, and pages that are not filled take no memory."""
    if isinstance(value, tuple):
        return [_made_up(each, filled) for each in value]
    if not isinstance(value, Layout):
        return value
    span = 1 + sum((n - 1) * stride for n, stride in zip(value.shape, value.strides, strict=True))
    values = torch.empty(max(0, span), dtype=value.dtype)
    if filled:
        # Zero is a valid index everywhere. A scalar may be the flag that skips an update.
        values.fill_(0.5 if value.dtype.is_floating_point and value.shape else 0)
    return values.as_strided(value.shape, value.strides)


def _distance(first: Operation, second: Operation) -> float:
    """How many doublings of the work part them."""
    return abs(math.log2(_work(first) / _work(second)))


def _seconds(operation: Operation, timed: Mapping[Any, dict[Operation, float]]) -> float:
    """As timed; or scaled from the nearest in size, of the same kernel if there is one."""
    peers: Iterable[tuple[Operation, float]] = timed[operation.kernel].items()
    if operation in timed[operation.kernel]:
        return timed[operation.kernel][operation]
    if not peers:
        peers = [pair for each in timed.values() for pair in each.items()]
    nearest, seconds = min(
        peers, key=lambda p: (bool(p[0].flops) != bool(operation.flops), _distance(operation, p[0]))
    )
    return seconds * _work(operation) / _work(nearest)
