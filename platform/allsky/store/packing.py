"""Percent and kelvin as 16-bit integers, under one CF scale and offset."""

import numpy as np

SCALE, OFFSET, FILL = 0.008, -20.0, 65535
CHIP_PX = 128


def pack(values: np.ndarray) -> np.ndarray:
    """To stored integers. Whatever is not finite, or is beyond any real value, becomes missing."""
    counts = np.subtract(values, OFFSET, dtype=np.float32)
    counts *= 1 / SCALE
    np.rint(counts, out=counts)
    counts[~((counts >= 0) & (counts < FILL))] = FILL
    return counts.astype(np.uint16)


def unpack(counts: np.ndarray) -> np.ndarray:
    """To float32 physical values, with NaN for what is missing."""
    values = counts * np.float32(SCALE) + np.float32(OFFSET)
    values[counts == FILL] = np.nan
    return values
