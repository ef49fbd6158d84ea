"""Peak memory of the commands on a tenfold input, against their own on the first."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import psutil

from allsky.bench.inputs import PLAIN_RECIPE
from allsky.bench.race import Race, Result
from allsky.demo.abi import write_scan

_SCANS = {"small": 2, "large": 10}
_STEPS_PER_SCAN = 20


def peak_mib(race: Race, *arguments: object) -> float:
    """Of an `allsky` command."""
    return watch(race, "-m", "allsky", *arguments).total_mib


class Usage(NamedTuple):
    seconds: float
    total_mib: float
    """The most that all the processes held at once, with shared pages counted once."""
    largest_mib: float
    """The most that any one process held."""


def watch(race: Race, *arguments: object) -> Usage:
    """Run Python with these arguments."""
    started_s = time.perf_counter()
    command = psutil.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"ALLSKY_HOME": str(race.folder), "MLFLOW_TRACKING_URI": ""},
        stdout=subprocess.DEVNULL,
    )
    total = largest = 0
    while command.poll() is None:
        with suppress(psutil.Error):
            family = [command, *command.children(recursive=True)]
            held = [process.memory_full_info() for process in family]
            total = max(total, sum(memory.pss for memory in held))
            largest = max(largest, *(memory.rss for memory in held))
        with suppress(psutil.TimeoutExpired):
            command.wait(0.2)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    return Usage(time.perf_counter() - started_s, total / 2**20, largest / 2**20)


def run(race: Race) -> list[Result]:
    """The larger store is also trained on for ten times as many steps."""
    peaks: dict[str, list[float]] = {"prepare": [], "train in one process": [], "train on Ray": []}
    for done, scans in enumerate((_SCANS[race.size], 10 * _SCANS[race.size])):
        race.progress(done, 2)
        files, store = race.folder / f"{scans}-scans", race.folder / f"{scans}-scans.zarr"
        for number in range(scans):
            write_scan(files, datetime(2000, 6, 1, 12) + timedelta(minutes=number), seed=number)
        peaks["prepare"].append(peak_mib(race, "prepare", "abi", files, "--out", store))
        train = (
            "train",
            "svtoa-tiny",
            *(f"{key}={value}" for key, value in PLAIN_RECIPE.items()),
            f"data.store={store}",
            f"train.steps={_STEPS_PER_SCAN * scans}",
        )
        peaks["train in one process"].append(peak_mib(race, *train, "cluster.workers=0"))
        peaks["train on Ray"].append(peak_mib(race, *train, "cluster.workers=1"))
    return [
        Result(f"{name}, tenfold input", tenfold, first, "MiB", first / tenfold)
        for name, (first, tenfold) in peaks.items()
    ]
