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
class Saving:
    """A checkpoint is about to be written."""

    step: int


@dataclass(frozen=True)
class Checkpointed:
    step: int


@dataclass(frozen=True)
class Noted:
    """Something that the user should know."""

    text: str


Event = Started | Measured | Pictured | Saving | Checkpointed | Noted
Reporter = Callable[[Event], None]


@dataclass
class Pulse:
    """A rank's sign of life, and the way to ask it to stop. Other threads use it."""

    beats: int = 0
    """All ranks beat at the same places, so one that holds the others up has the fewest."""
    doing: str = "starting"
    stop_asked: bool = False
    """If set on any rank, all take a checkpoint after the current step, and end."""

    def beat(self, doing: str) -> None:
        self.beats, self.doing = self.beats + 1, doing
