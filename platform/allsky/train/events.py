"""What the loop tells whoever watches it. Steps are counted as how many are done."""

from collections.abc import Callable
from dataclasses import dataclass

from allsky.pictures import Picture


@dataclass(frozen=True)
class Started:
    step: int
    """0, or the step of the checkpoint that the run resumed from."""
    steps: int
    setup: dict[str, object]
    """What was chosen for this hardware: precision, micro-batch and so on."""


@dataclass(frozen=True)
class Measured:
    by_step: dict[int, dict[str, float]]


@dataclass(frozen=True)
class Pictured:
    step: int
    picture: Picture


@dataclass(frozen=True)
class Checkpointed:
    step: int


Event = Started | Measured | Pictured | Checkpointed
Reporter = Callable[[Event], None]
