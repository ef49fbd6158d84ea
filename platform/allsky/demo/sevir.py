"""SYNTHETIC storms in SEVIR's layout: blobs that drift, seen by four made-up sensors."""

from datetime import datetime, timedelta
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from scipy import ndimage, special

from allsky.demo.noise import smooth_noise
from allsky.sources.sevir import CADENCE_MINUTES, FRAMES, SENSORS
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE, SYNTHETIC_LABEL

_BASE_PX = 64
# Each sensor's stored value under clear sky, what a storm adds, and how far around it that shows.
_LOOKS = {
    "vil": (0, 230, 0),
    "ir069": (-3000, -3800, 2),
    "ir107": (1500, -7500, 1.5),
    "vis": (900, 6500, 1.5),
}


def write_archive(folder: Path, events: int, shrink: int = 6) -> Path:
    """Write a catalogue and its files, with images `shrink` times smaller than the real ones."""
    ids = [f"S{number:06d}" for number in range(events)]
    storms = [_storm(seed) for seed in range(events)]
    offsets = ":".join(str(CADENCE_MINUTES * (frame - FRAMES // 2)) for frame in range(FRAMES))
    rows = []
    for sensor, (clear, stormy, spread) in _LOOKS.items():
        size = SENSORS[sensor].size_px // shrink
        name = f"{sensor}/2000/SEVIR_{sensor.upper()}_SYNTHETIC_2000.h5"
        (folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        nearest = np.arange(size) * _BASE_PX // size
        with h5py.File(folder / "data" / name, "w") as file:
            file.attrs[SYNTHETIC_ATTRIBUTE] = SYNTHETIC_LABEL
            file["id"] = np.array(ids, "S")
            images = file.create_dataset(
                sensor, (events, size, size, FRAMES), SENSORS[sensor].dtype
            )
            for index, storm in enumerate(storms):
                seen = clear + stormy * special.expit(2 * (storm + spread) - 3)
                images[index] = seen.astype(images.dtype)[nearest][:, nearest]
        rows += [
            {
                "id": event,
                "file_name": name,
                "file_index": index,
                "img_type": sensor,
                "time_utc": datetime(2000, 6, 1, 18) + timedelta(days=index),
                "minute_offsets": offsets,
                "episode_id": index,
                "llcrnrlat": 36,
                "llcrnrlon": -100,
                "urcrnrlat": 39.5,
                "urcrnrlon": -96,
            }
            for index, event in enumerate(ids)
        ]
    pd.DataFrame(rows).to_csv(folder / "CATALOG.csv", index=False)
    return folder


def _storm(seed: int) -> np.ndarray:
    """(y, x, frame): a field that drifts and slowly turns into another."""
    first, last = (
        ndimage.gaussian_filter(smooth_noise(_BASE_PX, 1.5, 2 * seed + n), 1, mode="wrap")
        for n in (0, 1)
    )
    velocity_px = np.random.default_rng(seed).uniform(-0.4, 0.4, 2)
    frames = [
        ndimage.shift(
            np.cos(f / 60) * first + np.sin(f / 60) * last,
            f * velocity_px,
            order=1,
            mode="grid-wrap",
        )
        for f in range(FRAMES)
    ]
    return np.stack(frames, axis=-1)
