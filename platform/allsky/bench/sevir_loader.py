"""Samples of the eight tasks per CPU-second, against h5py on SEVIR's own layout."""

import time
from collections.abc import Callable
from contextlib import ExitStack

import h5py
import numpy as np

from allsky.bench.inputs import sevir_store
from allsky.bench.race import Race, Result, compare, rate
from allsky.schedule import training_rows
from allsky.sources.sevir import SENSORS
from allsky.store.arrays import StoreReader
from allsky.store.record import read_record
from allsky.store.windows import Windows
from allsky.tasks import SEVIR_TASKS

# By size: the events, at SEVIR's real resolution, and the samples in a batch.
_SHAPES = {"small": (8, 16), "large": (32, 32)}
_STEPS = 2


def run(race: Race) -> list[Result]:
    """Both sides read the same frames of the same samples, as stored, from a warm page cache."""
    events, samples = _SHAPES[race.size]
    store = sevir_store(race.folder, events, shrink=1, split="train")
    by_task = [
        Windows(StoreReader(store), task, "train", read_record(store).length)
        for task in SEVIR_TASKS
    ]

    batches = [
        (windows, training_rows(0, step, samples, len(windows)).index)
        for step in range(_STEPS)
        for windows in by_task
    ]

    def timed(read: Callable[[Windows, np.ndarray], object]) -> Callable[[], float]:
        def work() -> None:
            for windows, index in batches:
                read(windows, index)

        return rate(work, samples * len(batches), time.process_time)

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
