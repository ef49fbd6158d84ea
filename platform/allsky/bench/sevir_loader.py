"""Samples of the eight tasks per CPU-second, against h5py on SEVIR's own layout."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count

import h5py
import numpy as np

from allsky.bench.inputs import sevir_store
from allsky.bench.race import Race, Result, compare, cpu_seconds, rate
from allsky.schedule import training_rows
from allsky.sources.sevir import SENSORS
from allsky.store.arrays import StoreReader
from allsky.store.record import read_record
from allsky.store.windows import Windows
from allsky.tasks import SEVIR_TASKS

# By size: the events, at SEVIR's real resolution, and the samples of each task in a round.
_SHAPES = {"small": (4, 8), "large": (24, 32)}


def run(race: Race) -> list[Result]:
    """Both sides read the same frames of the same samples, as stored, from a warm page cache."""
    events, samples = _SHAPES[race.size]
    store = sevir_store(race.folder, events, shrink=1, split="train")
    by_task = [
        Windows(StoreReader(store), task, "train", read_record(store).length)
        for task in SEVIR_TASKS
    ]

    def timed(read: Callable[[Windows, np.ndarray], object]) -> Callable[[], float]:
        steps = count()

        def work() -> None:
            for windows in by_task:
                read(windows, training_rows(0, next(steps), samples, len(windows)).index)

        return rate(work, samples * len(by_task), cpu_seconds)

    with ExitStack() as files:
        images = {
            name: files.enter_context(h5py.File(next(race.folder.rglob(f"*_{name.upper()}_*.h5"))))[
                name
            ]
            for name in SENSORS
        }

        def with_h5py(
            pick: Callable[[h5py.Dataset, int, np.ndarray], np.ndarray],
        ) -> Callable[[], float]:
            def read(windows: Windows, index: np.ndarray) -> list[np.ndarray]:
                places = list(zip(*windows.locate(index), strict=True))
                return [
                    np.stack(
                        [
                            pick(images[name], row, origin + windows.task.offsets(name))
                            for row, origin in places
                        ]
                    )
                    for name in windows.task.channels
                ]

            return timed(read)

        rates = race.rates(
            {
                "ours": timed(lambda windows, index: windows.read(index, "query")),
                "whole events": with_h5py(lambda data, row, frames: data[row][:, :, frames]),
                "chosen frames": with_h5py(lambda data, row, frames: data[row, :, :, frames]),
            },
            rounds=5,
        )
    faster = max(("whole events", "chosen frames"), key=lambda way: np.median(rates[way]))
    return [
        compare(
            f"sevir-loader, h5py reading {faster}", rates["ours"], rates[faster], "samples/CPU-s"
        )
    ]
