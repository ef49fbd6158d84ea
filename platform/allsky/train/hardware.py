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
# For the layers outside the blocks, the backward pass's temporaries, and fragmentation.
_ACTIVATION_MARGIN = 1.3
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


def state_bytes(parameters: int, dtype: torch.dtype, cluster: ClusterSettings, ranks: int) -> float:
    """Device memory for weights, gradients and the optimiser's state, on one worker."""
    stage = cluster.stage(ranks)
    partition = 0 if cluster.offload else 4 / ranks
    weights, gradients = (partition if stage >= first else 4 for first in (3, 2))
    # ZeRO adds a master copy of its partition, and a flat copy of that partition's gradient.
    optimizer = 8 if stage == 0 else 4 * partition
    lowered_weights = 0 if dtype == torch.float32 else 2
    return parameters * (weights + gradients + optimizer + lowered_weights)


def fit_to_hardware(
    model: nn.Module,
    train: TrainSettings,
    cluster: ClusterSettings,
    world: World,
    steps: int,
    free_bytes: int,
) -> Fit:
    """Choose whatever the settings leave open. The model may be on the meta device."""
    dtype, blocks = compute_type(train.precision, world.device), repeated_blocks(model)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    state = state_bytes(parameters, dtype, cluster, world.size)
    # Under autocast, norms and the residual stream stay float32.
    value_bytes = (4 if dtype == torch.float32 else 3) * _ACTIVATION_MARGIN

    def sample_values(recomputed: int) -> int:
        dropped, kept = blocks[:recomputed], blocks[recomputed:]
        replayed = max((block.activation_values for block in dropped), default=0)
        stored = sum(b.input_values for b in dropped) + sum(b.activation_values for b in kept)
        return max(1, stored + replayed)

    def fitting(recomputed: int) -> int:
        room = free_bytes * _USABLE_MEMORY_SHARE - state
        return math.floor(room / (value_bytes * sample_values(recomputed)))

    share = math.ceil(train.batch_size / world.size)
    wanted = min(share, train.micro_batch_size or _LEAST_EFFICIENT_MICRO_BATCH)
    if train.recompute is None:
        recomputed = next((n for n in range(len(blocks)) if fitting(n) >= wanted), len(blocks))
    else:
        recomputed = round(train.recompute * len(blocks))
    largest = train.micro_batch_size or fitting(recomputed)
    if largest < 1:
        raise UserError(
            f"{parameters:,} parameters and their optimiser state need {state / 1e9:.1f} GB per "
            f"worker before any activations, and {free_bytes / 1e9:.1f} GB is free. Use a smaller "
            "preset, more workers with cluster.zero=3, or cluster.offload=true on GPUs."
        )

    pays = world.device.type != "cpu" and sample_values(0) * share * steps > _COMPILE_FROM_VALUES
    # ZeRO-3 gathers weights in hooks on every layer, each of which would end a compiled graph.
    pays &= cluster.stage(world.size) < 3
    return Fit(
        compute_type=dtype,
        micro_batch_size=math.ceil(share / math.ceil(share / largest)),
        recomputed_blocks=recomputed,
        compiled=pays if train.compile is None else train.compile,
    )
