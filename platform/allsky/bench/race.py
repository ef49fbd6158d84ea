"""Timing contenders in turns, so that whatever else the machine does slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

Size = Literal["small", "large"]


@dataclass(frozen=True)
class Result:
    """A ratio above 1 means that we are ahead."""

    name: str
    ours: float
    baseline: float
    unit: str
    ratio: float


@dataclass(frozen=True)
class Race:
    """What a benchmark is given."""

    size: Size
    folder: Path
    """Empty, and removed afterwards."""
    progress: Callable[[int, int], None]
    train: Callable[..., Any]
    sweep: Callable[..., Any]
    """These two commands as functions, for benchmarks of the whole product."""
    plot: Path
    store: Path | None = None
    quick: bool = False
    """For the quality races: where to draw, the user's data, and whether to run each side once."""

    def rates(
        self, contenders: Mapping[str, Callable[[], float]], rounds: int
    ) -> dict[str, list[float]]:
        """Each contender's rate in each round."""
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for done in range(rounds):
            self.progress(done, rounds)
            for name, contender in contenders.items():
                rates[name].append(contender())
        self.progress(rounds, rounds)
        return rates


def compare(name: str, ours: list[float], baseline: list[float], unit: str) -> Result:
    """The medians over the rounds, and their ratio."""
    our_rate, their_rate = statistics.median(ours), statistics.median(baseline)
    return Result(name, our_rate, their_rate, unit, our_rate / their_rate)


def cpu_seconds() -> float:
    """Used so far by this process and all of its descendants."""
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            used = child.cpu_times()
            total += used.user + used.system
    return total


def rate(
    work: Callable[[], object], items: int, clock: Callable[[], float] = time.perf_counter
) -> Callable[[], float]:
    """A contender that does `work` on so many items. It is run once first, untimed, to warm up."""

    def contender() -> float:
        started = clock()
        work()
        return items / (clock() - started)

    work()
    return contender
