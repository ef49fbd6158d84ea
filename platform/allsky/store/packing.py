"""Physical values to stored numbers and back."""

import numpy as np

from allsky.store.record import Encoding

CHIP_PX = 128
CHIPS = Encoding(
    unit="% or K", dtype="uint16", scale=0.008, offset=-20, fill=65535, size_px=CHIP_PX
)
"""One CF scale and offset cover both percent and kelvin."""


def pack(values: np.ndarray, encoding: Encoding = CHIPS) -> np.ndarray:
    """Whatever is not finite, or is beyond what the stored type holds, becomes missing."""
    counts = np.subtract(values, encoding.offset, dtype=np.float32)
    counts *= 1 / encoding.scale
    if encoding.fill is None:
        return np.where(np.isfinite(counts), counts, np.nan)
    np.rint(counts, out=counts)
    limits = np.iinfo(encoding.dtype)
    counts[~((counts >= limits.min) & (counts <= limits.max))] = encoding.fill
    return counts.astype(encoding.dtype)


def unpack(counts: np.ndarray, encoding: Encoding = CHIPS) -> np.ndarray:
    """To float32, with NaN for what is missing."""
    values = counts * np.float32(encoding.scale) + np.float32(encoding.offset)
    values[counts == encoding.fill] = np.nan
    return values


def is_missing(counts: np.ndarray, encoding: Encoding = CHIPS) -> np.ndarray:
    return np.isnan(counts) if encoding.fill is None else counts == encoding.fill
