"""Random fields that look a little like weather."""

import numpy as np
from scipy import fft


def smooth_noise(size_px: int, steepness: float, seed: int) -> np.ndarray:
    """A field of unit variance whose amplitude falls with frequency, as clouds' does."""
    white = np.random.default_rng(seed).standard_normal((size_px, size_px), np.float32)
    frequency = np.hypot(fft.fftfreq(size_px)[:, None], fft.rfftfreq(size_px)).astype(np.float32)
    field = fft.irfft2(fft.rfft2(white) * (frequency + 1 / 256) ** -steepness, white.shape)
    return (field - field.mean()) / field.std()
