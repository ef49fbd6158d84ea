"""Shuffled chips per CPU-second, ready to copy to the device, against the authors' loader."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import webdataset
from torchvision.transforms import v2

from allsky.bench.inputs import bare_job, noise_chips, noise_store
from allsky.bench.race import Race, Result, compare, cpu_seconds, rate
from allsky.channels import MODIS, bands_of
from allsky.cluster.session import ray_session
from allsky.models.card import Scaling

# By size: the chips in the store, and the batch.
_SHAPES = {"small": (320, 32), "large": (3200, 128)}
_SHUFFLE_BUFFER_CHIPS = 100


def _write_tars(folder: Path, count: int) -> list[str]:
    chips = (chip for block in noise_chips(count) for chip in block)
    with webdataset.ShardWriter(str(folder / "%04d.tar"), maxcount=160, verbose=0) as shards:
        for number, chip in enumerate(chips):
            channels_last = np.ascontiguousarray(chip.transpose(1, 2, 0))
            shards.write({"__key__": f"{number:07d}", "input.npy": channels_last})
    return sorted(map(str, folder.glob("*.tar")))


def _webdataset_batches(tars: list[str], batch_size: int, crop: bool) -> Iterator[torch.Tensor]:
    low, span = (
        torch.tensor(values)[:, None, None] for _, values in Scaling.released(bands_of(MODIS))
    )
    resize = v2.RandomResizedCrop(128, (0.67, 1.0), interpolation=v2.InterpolationMode.BICUBIC)

    def transform(sample: dict) -> torch.Tensor:
        chip = (torch.from_numpy(sample["input.npy"]).permute(2, 0, 1) - low) / span
        return resize(chip) if crop else chip

    dataset = webdataset.WebDataset(tars, resampled=True, shardshuffle=False)
    chips = dataset.shuffle(_SHUFFLE_BUFFER_CHIPS).decode().map(transform)
    # No worker processes: they would only add the CPU time of moving batches between processes.
    return iter(torch.utils.data.DataLoader(chips, batch_size))


def run(race: Race) -> list[Result]:
    """Ours crops on the device, so the baseline is also timed without its crop."""
    count, batch_size = _SHAPES[race.size]
    feed = bare_job(
        "svtoa-tiny", noise_store(race.folder, count), {"train.batch_size": batch_size}
    ).feed
    tars, steps = _write_tars(race.folder, count), range(1 << 20)
    torch.set_num_threads(1)  # idle threads spin, which would count against the baseline

    def timed(batches: Iterator[object], chips: int) -> Callable[[], float]:
        return rate(lambda: deque(islice(batches, chips // batch_size), 0), chips, cpu_seconds)

    def baselines() -> dict[str, Callable[[], float]]:
        return {
            "cropped": timed(_webdataset_batches(tars, batch_size, crop=True), 384),
            "uncropped": timed(_webdataset_batches(tars, batch_size, crop=False), 384),
        }

    # Each loader is timed while only its own processes exist.
    contenders = baselines()
    reader = timed((feed.training(step, 0, 1) for step in steps), 4096)
    rates = race.rates({"reader": reader, **contenders}, rounds=5)
    with ray_session():
        from allsky.cluster.data import stream_batches

        with closing(stream_batches(feed, steps, 0, 1)) as batches:
            rates |= race.rates({"Ray Data": timed(batches, 8192)}, rounds=5)
    return [
        compare(f"{ours}{suffix}", rates[ours], rates[baseline], "chips/CPU-s")
        for baseline, suffix in (("cropped", ""), ("uncropped", ", baseline not cropping"))
        for ours in ("reader", "Ray Data")
    ]
