"""The options of the loop and the optimiser. Nothing here needs PyTorch."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from allsky.config import Settings

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Settings):
    """How long to train, on how much at a time, and how often to look."""

    steps: int | None = Field(None, ge=1, le=10**9)
    """Optimiser steps. If set, it wins over `epochs`."""
    epochs: float | None = Field(None, gt=0, le=10**6)
    """Passes over the training split."""
    batch_size: int = Field(16, ge=1, le=1 << 20)
    """Samples per step, over all workers."""
    seed: int = Field(0, ge=0, lt=1 << 63)
    """Decides the initial weights, the order of samples, masks, crops and drop path."""
    init_from: str | None = None
    """A model folder or `models:/` URI, whose weights, architecture and scaling start the run."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of matrix products. `auto`: float32 on a CPU; on a GPU bfloat16, or else scaled float16."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Samples per forward pass on one worker. By default, as many as fit in memory."""
    recompute: Share | None = None
    """The share of blocks recomputed in the backward pass. By default, as few as memory allows."""
    compile: bool | None = None
    """Whether to compile the blocks. By default, only when the run is long enough to gain."""
    checkpoint_every: int = Field(1000, ge=1)
    """Steps between checkpoints. Each is validated first."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the latest checkpoints stay on disk."""
    validate_every: int = Field(500, ge=1)
    """Steps between validations. The first and the last step are always validated."""
    val_samples: int = Field(256, ge=1)
    """At most this many validation samples are scored: the same ones each time."""
    log_every: int = Field(10, ge=1)
    """Steps between reports, each of which makes the host wait for the device."""

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("set train.steps or train.epochs")
        return self

    def total_steps(self, training_samples: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * training_samples / self.batch_size)


class OptimizerSettings(Settings):
    """The update rule, and its rate: a linear warm-up, then a cosine or a constant."""

    name: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalises the updates of the blocks' matrices, and leaves the rest to AdamW."""
    rate: float = Field(1e-3, gt=0)
    """The peak learning rate."""
    base_width: int | None = Field(None, ge=1, le=16384)
    """The width that `rate` is meant for; other widths adapt it by layer. `null`: none adapts."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """After the warm-up. `constant` holds the peak until the cooldown, and then falls as 1 − √t."""
    warmup_share: Share = 0.05
    """The share of the run over which the rate rises to its peak."""
    warmup_steps: int | None = Field(None, ge=0, le=10**9)
    """The same in steps. If set, it wins over `warmup_share`."""
    cooldown_share: Share = 0.2
    """The share of the run, at its end, over which a `constant` rate falls."""
    start_rate_share: Share = 0.0
    """The rate that the warm-up starts from, as a share of the peak."""
    final_rate_share: Share = 0.02
    """The rate that the run ends on, as a share of the peak."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """AdamW's decay rates for its two moments."""
    epsilon: float = Field(1e-8, gt=0)
    """AdamW ignores gradients well under this, such as those that are only rounding."""
    weight_decay: float = Field(0.05, ge=0)
    """Norms, biases, tokens, logit scales and the position bias are exempt."""
    clip_norm: float | None = Field(1.0, gt=0)
    """The gradient's global norm is cut to this. `null`: no clipping."""

    def cooldown_start(self, steps: int) -> int:
        """The first step, counted from 0, at which the rate may fall in a run of `steps`.

        With `warmup_steps` set, all longer runs have the same rates on the steps before it.
        """
        warm = min(self._warmup_steps(steps), steps)
        if self.schedule == "cosine":
            return warm
        return max(warm, steps - round(self.cooldown_share * steps))

    def _warmup_steps(self, steps: int) -> int:
        return round(self.warmup_share * steps) if self.warmup_steps is None else self.warmup_steps

    def rate_at(self, step: int, steps: int) -> float:
        """The rate for a step, counted from 0, of a run of `steps`."""
        warmup_steps, start = self._warmup_steps(steps), self.cooldown_start(steps)
        if step < warmup_steps:
            floor, rise = self.start_rate_share, (step + 1) / warmup_steps
        elif step < start:
            return self.rate
        else:
            floor, progress = self.final_rate_share, (step - start) / (steps - start)
            cosine = self.schedule == "cosine"
            rise = (1 + math.cos(math.pi * progress)) / 2 if cosine else 1 - math.sqrt(progress)
        return self.rate * (floor + (1 - floor) * rise)


class ClusterSettings(Settings):
    """Where the run trains. None of this changes what it learns."""

    workers: int | None = Field(None, ge=0, le=1 << 16)
    """By default one per GPU, or one in all without GPUs. 0: in this process, without Ray."""
    zero: int | None = Field(None, ge=0, le=3)
    """The ZeRO stage: workers share the optimiser's state at 1, gradients at 2 and weights at 3."""
    offload: bool = False
    """Keep the optimiser's state, and at stage 3 the weights too, in the host's memory."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` uses GPUs if there are any."""
    start_timeout_s: float = Field(120, gt=0)
    """How long to wait for a busy cluster to free the resources that the run needs."""

    def stage(self, ranks: int) -> int:
        """By default 2, or 0 for a lone worker, which has no one to share with."""
        if self.workers == 0:
            return 0
        if self.zero is None:
            return 2 if ranks > 1 or self.offload else 0
        return self.zero

    @model_validator(mode="after")
    def _offload_needs_zero(self) -> Self:
        if self.offload and (self.zero == 0 or self.workers == 0):
            raise ValueError("cluster.offload needs cluster.zero and cluster.workers of 1 or more")
        return self
