"""Small synthetic stores whose labels can be learnt from their chips."""

import numpy as np
from scipy.ndimage import gaussian_filter

from allsky.channels import ABI, bands_of
from allsky.store.packing import CHIP_PX, pack
from allsky.store.record import CURTAIN_PROFILES, Labels, Source, StoreRecord
from allsky.store.writer import writing

CLASSES = {"classes": ("low", "middle", "high"), "class_ids": (10, 20, 30)}


def labelled_store(path, extent="pixel", classes=True, counts=(24, 8, 8), seed=0):
    """Every channel shows one smooth field between 0 and 1, and the labels follow from it.

    Real values are a height of 12 km × the field. Curtains have cloud up to that height, along
    a slanted track, where the field is over a third. Some labels of pixels and curtains are NaN.
    """
    random, count = np.random.default_rng(seed), sum(counts)
    noise = gaussian_filter(random.normal(size=(count, CHIP_PX, CHIP_PX)), (0, 8, 8), mode="wrap")
    level = random.permutation(np.linspace(0.1, 0.9, count))[:, None, None]
    field = np.clip(level + 0.2 * noise / noise.std(), 0, 1)
    low, high = np.array([(band.low, band.high) for band in bands_of(ABI)]).T[:, :, None, None]
    samples = {"chips": pack(low + (high - low) * field[:, None])}
    if extent == "curtain":
        labels = Labels.cloud_curtains("2B-CLDCLASS-LIDAR")
        samples |= _curtains(field, np.array(labels.heights_km), random)
    else:
        labels = Labels(name="height", extent=extent, **(CLASSES if classes else {"unit": "km"}))
        seen = field if extent == "pixel" else field.mean(axis=(1, 2))
        values = (np.digitize(seen, (1 / 3, 2 / 3)) if classes else 12 * seen).astype(np.float32)
        if extent == "pixel":
            values[:, :8] = np.nan
        samples["labels"] = values
    with writing(path, StoreRecord(kind="chips", channels=ABI, labels=labels)) as store:
        store.append(samples, np.repeat([0, 1, 2], counts))
        store.end_source(Source(id="test", files=("test",), split="unverified", synthetic=True))
    return path


def _curtains(field, heights_km, random):
    along = np.arange(CURTAIN_PROFILES) - CURTAIN_PROFILES // 2
    rows = np.tile(64.0 + along, (len(field), 1))
    columns = 64 + random.uniform(-0.4, 0.4, (len(field), 1)) * along
    under = field[np.arange(len(field))[:, None], rows.astype(int), columns.round().astype(int)]
    cloud = ((under[..., None] > 1 / 3) & (heights_km < 12 * under[..., None])).astype(np.float32)
    cloud[:, :10, 0] = np.nan  # terrain
    return {"labels": cloud, "track_y": rows, "track_x": columns}
