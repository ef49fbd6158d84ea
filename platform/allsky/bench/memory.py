"""Peak memory of the commands on a tenfold input, against their own on the first."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime, timedelta

import psutil

from allsky.bench.race import Race, Result
from allsky.demo.abi import write_scan

_SCANS = {"small": 2, "large": 10}
_STEPS_PER_SCAN = 20


def peak_mib(race: Race, *arguments: object) -> float:
    """The most that a command's processes held at once, with shared pages counted once."""
    command = psutil.Popen(
        [sys.executable, "-m", "allsky", *map(str, arguments)],
        env=os.environ | {"ALLSKY_HOME": str(race.folder), "MLFLOW_TRACKING_URI": ""},
        stdout=subprocess.DEVNULL,
    )
    peak = 0
    while command.poll() is None:
        with suppress(psutil.Error):
            family = [command, *command.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
        time.sleep(0.1)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    return peak / 2**20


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
            f"data.store={store}",
            f"train.steps={_STEPS_PER_SCAN * scans}",
        )
        peaks["train in one process"].append(peak_mib(race, *train, "cluster.workers=0"))
        peaks["train on Ray"].append(peak_mib(race, *train, "cluster.workers=1"))
    return [
        Result(f"{name}, tenfold input", tenfold, first, "MiB", first / tenfold)
        for name, (first, tenfold) in peaks.items()
    ]
