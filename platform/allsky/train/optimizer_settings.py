"""The options of the optimiser and its rate. Nothing here needs PyTorch."""

import math
from typing import Annotated, Literal

from pydantic import Field

from allsky.config import Settings
from allsky.train.settings import Share

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Settings):
    """The update rule, and its rate: a linear warm-up, then a cosine or a constant."""

    name: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalises the updates of the blocks' matrices, and leaves the rest to AdamW."""
    rate: float = Field(1e-3, gt=0)
    """The peak learning rate."""
    base_width: int | None = Field(None, ge=1, le=16384)
    """The width that `rate` is meant for; other widths adapt it by layer. `null`: none adapts."""
    layer_decay: float | None = Field(None, gt=0, le=1)
    """For fine-tuning: a layer's rate is multiplied by this once for each block after it."""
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
