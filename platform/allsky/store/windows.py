"""The samples of a task in an event store: every place where all of its frames exist."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from allsky.channels import DAY_ZENITH_DEGREES, REFLECTED_LIGHT
from allsky.schedule import nested_subset
from allsky.store.arrays import StoreReader
from allsky.store.layout import minutes_of
from allsky.store.record import Split
from allsky.tasks import Task


@dataclass(frozen=True)
class Windows:
    """Numbered by event, then by time. It takes a byte per frame of the split."""

    reader: StoreReader
    task: Task
    split: Split
    events: int
    daylight_only: bool = False
    """Leave out windows whose reflected light is at night, where there is nothing to learn."""

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.reader.rows(self.split, np.arange(self.events))

    @cached_property
    def _usable(self) -> np.ndarray:
        """(event, start): whether the task's span can start at that frame."""
        span, usable = self.task.span, np.array(True)
        for name in self.task.channels:
            present = np.isfinite(self.reader.read(minutes_of(name), self._rows))
            if self.daylight_only and name in REFLECTED_LIGHT:
                present &= ~(self.reader.read("solar_zenith", self._rows) >= DAY_ZENITH_DEGREES)
            starts = max(0, present.shape[1] - len(span) + 1)
            for offset in self.task.offsets(name):
                usable = usable & present[:, offset - span.start :][:, :starts]
        return usable

    @cached_property
    def _ends(self) -> np.ndarray:
        return self._usable.sum(axis=1).cumsum()

    def __len__(self) -> int:
        return int(self._ends[-1]) if self.events else 0

    def locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's row in the store, and the frame that its offsets count from."""
        events = np.searchsorted(self._ends, index, side="right")
        counted = self._usable[events].cumsum(axis=1)
        within = index - (self._ends[events] - counted[:, -1])
        return self._rows[events], (counted > within[:, None]).argmax(axis=1) - self.task.span.start

    def read(self, index: np.ndarray, role: str) -> dict[str, np.ndarray]:
        """`<role>/<channel>`: (window, frame, y, x), with the frames of `task.offsets` alone."""
        rows, origins = self.locate(index)
        return {
            f"{role}/{name}": self.reader.read_frames(
                name, rows, origins[:, None] + self.task.offsets(name)
            )
            for name in self.task.channels
        }


@dataclass(frozen=True)
class Subset:
    """So many windows, which lie within any larger subset."""

    windows: Windows
    count: int

    def __len__(self) -> int:
        return self.count

    def locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.windows.locate(nested_subset(index, len(self.windows)))

    def read(self, index: np.ndarray, role: str) -> dict[str, np.ndarray]:
        return self.windows.read(nested_subset(index, len(self.windows)), role)
