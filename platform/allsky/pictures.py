"""Pictures as plain data, so that workers can describe one and the driver draw it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Strip:
    """Images of one quantity, side by side on one colour scale. NaN is drawn as missing."""

    channel: str
    unit: str
    images: dict[str, np.ndarray]
    """By their captions: (y, x), or (y, x, 3) for colours from 0 to 1."""
    classes: tuple[str, ...] = ()
    """If given, each value is a place among these."""
    limits: tuple[float, float] | None = None
    """The ends of the scale. By default they follow the images."""
    difference: bool = False
    """Whether it shows prediction minus truth, on a scale with 0 in the middle."""
    top_km: float | None = None
    """If given, the images are curtains (height, profile) from this height down to sea level."""


@dataclass(frozen=True)
class Picture:
    """Strips, one under another."""

    name: str
    strips: list[Strip]
