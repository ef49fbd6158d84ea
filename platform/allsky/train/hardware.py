"""Fitting a run to its hardware. None of these choices changes what it learns, beyond rounding."""

import math
from dataclasses import dataclass

import psutil
import torch
from torch import nn

from allsky.errors import UserError
from allsky.models.blocks import repeated_blocks
from allsky.train.settings import ClusterSettings, TrainSettings
from allsky.train.world import World

# Accumulation costs no arithmetic and recomputation a third more, so the micro-batch shrinks first.
# Below this size the device would idle, and blocks are recomputed instead.
_LEAST_EFFICIENT_MICRO_BATCH = 8
# The rest is for fragmentation, the libraries' workspaces and DeepSpeed's buckets.
_USABLE_MEMORY_SHARE = 0.85
# Compiling takes a minute or two, which a GPU worker wins back from about this many activation
# values (some minutes of work). On a CPU it would displace `fast_linear_layers`, and lose.
_COMPILE_FROM_VALUES = 1e13


@dataclass(frozen=True)
class Fit:
    """How one worker runs its share of a step."""

    compute_type: torch.dtype
    micro_batch_size: int
    recomputed_blocks: int
    compiled: bool

    def apply(self, model: nn.Module) -> None:
        for number, block in enumerate(repeated_blocks(model)):
            # The first blocks have the most tokens, and so free the most memory.
            block.recompute = number < self.recomputed_blocks
            if self.compiled:
                # Blocks share their code, and each shape of each kind of block is compiled apart.
                block.compile(dynamic=False, recompile_limit=64)


def compute_type(precision: str, device: torch.device) -> torch.dtype:
    """The type of matrix products."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cpu":
        return torch.float32
    backend = torch.get_device_module(device)
    has_bfloat16 = getattr(backend, "is_bf16_supported", lambda **_: False)
    return torch.bfloat16 if has_bfloat16(including_emulation=False) else torch.float16


def free_memory_bytes(world: World) -> int:
    """What the worker with the least memory has free. All ranks must call together."""
    if world.device.type == "cpu":
        return world.min(psutil.virtual_memory().available // world.local_size)
    return world.min(torch.accelerator.get_memory_info(world.device)[0])


def state_bytes(
    parameters: int, dtype: torch.dtype, cluster: ClusterSettings, ranks: int, frozen: int = 0
) -> float:
    """Device memory for weights, gradients and the optimiser's state, on one worker.

    frozen: how many of the parameters do not train.
    """
    stage = cluster.stage(ranks)
    partition = 0 if cluster.offload else 4 / ranks
    weights, gradients = (partition if stage >= first else 4 for first in (3, 2))
    # ZeRO adds a master copy of its partition, and a flat copy of that partition's gradient.
    optimizer = 8 if stage == 0 else 4 * partition
    lowered_weights = 0 if dtype == torch.float32 else 2
    return parameters * (weights + lowered_weights) + (parameters - frozen) * (
        gradients + optimizer
    )


@dataclass(frozen=True)
class Demand:
    """What a job's objective asks of a worker, from `Cost.demand`."""

    task_samples: int
    """The size of a step's batch of one task, over all workers. No pass spans two tasks."""
    sample_bytes: float
    """The most that a float32 pass holds at once, per sample, with nothing recomputed."""


class Memory:
    """The tensors on one worker's device. The model may be on the meta device."""

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        cluster: ClusterSettings,
        ranks: int,
        demand: Demand,
    ) -> None:
        self.blocks = repeated_blocks(model)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
        self.state_bytes = state_bytes(self.parameters, dtype, cluster, ranks, frozen)
        in_blocks = sum(block.activation_values for block in self.blocks)
        self.sample_values = demand.sample_bytes / 4
        self._other_values = max(0, self.sample_values - in_blocks)
        # Under autocast, norms and the residual stream stay float32.
        self._value_bytes = 4 if dtype == torch.float32 else 3

    def sample_bytes(self, recomputed: int) -> float:
        """What each sample of a micro-batch adds, if the first so many blocks are recomputed."""
        dropped, kept = self.blocks[:recomputed], self.blocks[recomputed:]
        replayed = max((block.activation_values for block in dropped), default=0)
        stored = sum(b.input_values for b in dropped) + sum(b.activation_values for b in kept)
        values = min(self.sample_values, self._other_values + stored + replayed)
        return self._value_bytes * max(1, values)

    def peak_bytes(self, micro_batch_size: int, recomputed: int) -> float:
        training = self.state_bytes + micro_batch_size * self.sample_bytes(recomputed)
        # Every worker builds the whole model before ZeRO-3 shares it out.
        return max(training, 4 * self.parameters)


def fit_to_hardware(
    model: nn.Module,
    train: TrainSettings,
    cluster: ClusterSettings,
    world: World,
    steps: int,
    free_bytes: int,
    demand: Demand,
) -> Fit:
    """Choose whatever the settings leave open, or refuse what cannot fit."""
    dtype = compute_type(train.precision, world.device)
    memory = Memory(model, dtype, cluster, world.size, demand)
    blocks = len(memory.blocks)

    def fitting(recomputed: int) -> int:
        room = free_bytes * _USABLE_MEMORY_SHARE - memory.state_bytes
        return math.floor(room / memory.sample_bytes(recomputed))

    share = math.ceil(demand.task_samples / world.size)
    wanted = min(share, train.micro_batch_size or _LEAST_EFFICIENT_MICRO_BATCH)
    if train.recompute is None:
        recomputed = next((n for n in range(blocks) if fitting(n) >= wanted), blocks)
    else:
        recomputed = round(train.recompute * blocks)
    largest = train.micro_batch_size or fitting(recomputed)
    micro_batch_size = math.ceil(share / math.ceil(share / max(1, largest)))
    # A micro-batch that the user chose may use the reserve too.
    if largest < 1 or memory.peak_bytes(micro_batch_size, recomputed) > free_bytes:
        raise _too_large(memory, micro_batch_size, recomputed, free_bytes)

    values = memory.sample_values * train.batch_size / world.size * steps
    pays = world.device.type != "cpu" and blocks > 0 and values > _COMPILE_FROM_VALUES
    # ZeRO-3 gathers weights in hooks on every layer, each of which would end a compiled graph.
    pays &= cluster.stage(world.size) < 3
    return Fit(
        compute_type=dtype,
        micro_batch_size=micro_batch_size,
        recomputed_blocks=recomputed,
        compiled=pays if train.compile is None else train.compile,
    )


def _too_large(memory: Memory, samples: int, recomputed: int, free_bytes: int) -> UserError:
    if 4 * memory.parameters > free_bytes:
        way_out = "Use a smaller preset: every worker starts with all of the weights."
    elif memory.peak_bytes(1, len(memory.blocks)) <= free_bytes * _USABLE_MEMORY_SHARE:
        way_out = "Leave train.micro_batch_size and train.recompute out, and both will be fitted."
    else:
        way_out = (
            "Use a smaller preset, more workers with cluster.zero=3, or cluster.offload=true on "
            "GPUs."
        )
    return UserError(
        f"{memory.parameters:,} parameters and their optimiser state need "
        f"{memory.state_bytes / 1e9:.1f} GB per worker, and a micro-batch of {samples} another "
        f"{samples * memory.sample_bytes(recomputed) / 1e9:.1f} GB. {free_bytes / 1e9:.1f} GB is "
        f"free, of which {1 - _USABLE_MEMORY_SHARE:.0%} is kept in reserve. {way_out} "
        "`allsky plan` shows what fits."
    )
