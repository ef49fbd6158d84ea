"""The options of the loop, and of where it runs. Nothing here needs PyTorch."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from allsky.config import Settings

_RANGE = re.compile(r"(\d+)\s*(?:-|–|\.\.|:|,)\s*(\d+)")

Share = Annotated[float, Field(ge=0, le=1)]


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
    skip_steps: int | None = Field(None, ge=1, le=10**9)
    """For a fork: pass over the batches of so many steps, from the checkpoint on."""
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
    checkpoint_minutes: float = Field(15, gt=0)
    """The longest time between checkpoints, whatever the steps."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the latest checkpoints are kept."""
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


class ClusterSettings(Settings):
    """Where the run trains. None of this changes what it learns."""

    workers: int | None = Field(None, ge=0, le=1 << 16)
    """A number, or a range such as `8-64`. Default: one per GPU, or one. 0: without Ray."""
    min_workers: int | None = Field(None, ge=1)
    """The lower end of that range: the run trains on as few, and grows when it can."""
    zero: int | None = Field(None, ge=0, le=3)
    """The ZeRO stage: workers share the optimiser's state at 1, gradients at 2 and weights at 3."""
    offload: bool = False
    """Keep the optimiser's state, and at stage 3 the weights too, in the host's memory."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` uses GPUs if there are any."""
    start_timeout_s: float | None = Field(None, gt=0)
    """How long to wait for workers: by default 2 minutes, or an hour if the cluster can grow."""
    grow_after_s: float = Field(120, ge=0)
    """How long new room is left for more to join it, before the run restarts on all of it."""
    stall_timeout_s: float = Field(1800, gt=0)
    """A run in which no worker has moved for so long restarts, and names who held it up."""
    restarts: int = Field(5, ge=0)
    """How many failures in a row, with no checkpoint between, the run restarts after."""

    @model_validator(mode="before")
    @classmethod
    def _range_of_workers(cls, fields: Any) -> Any:
        workers = fields.get("workers") if isinstance(fields, dict) else None
        if isinstance(workers, str) and (match := _RANGE.fullmatch(workers.strip())):
            workers = match.groups()
        if isinstance(workers, list | tuple) and len(workers) == 2:
            return fields | {"min_workers": workers[0], "workers": workers[1]}
        return fields

    @model_validator(mode="after")
    def _range_ascends(self) -> Self:
        if self.min_workers and self.min_workers > (self.workers or 0):
            raise ValueError("write a range as cluster.workers=LEAST-MOST")
        return self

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
