"""A few numbers that sum up a chip's land and cloud cover, and how it is arranged.

The classes are rough, and need no outside map. They only have to bring like scenes together.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from allsky.channels import DAY_ZENITH_DEGREES, Channel, nearest
from allsky.store.packing import unpack

_STRIDE_PX = 4
# In µm. The first of each that a store has is used.
_WAVELENGTHS = {
    "visible": (0.47, 0.65, 0.55),
    "near": (0.86,),
    "short": (1.63, 2.2),
    "window": (11.0, 10.4, 12.0),
}
_HIGH_CLOUD_K, _MIDDLE_CLOUD_K = 235, 262


def cover_features(
    chips: np.ndarray, solar_zenith: np.ndarray, bands: Sequence[Channel]
) -> np.ndarray:
    """(chip, feature) from packed chips. Each feature is about 0 to 1, and 0 without its bands."""

    def band(role: str) -> np.ndarray:
        places = (nearest(bands, wavelength_um) for wavelength_um in _WAVELENGTHS[role])
        place = next((place for place in places if place is not None), None)
        pixels = unpack(chips[:, place or 0, ::_STRIDE_PX, ::_STRIDE_PX])
        return pixels * np.nan if place is None else pixels

    # As if the sun were overhead, so that the hour does not decide the cluster.
    sun = np.cos(np.radians(np.nan_to_num(solar_zenith, nan=45)))
    light = np.where(solar_zenith >= DAY_ZENITH_DEGREES, np.nan, 100 * sun)[:, None, None]
    visible, near, short = (band(role) / light for role in ("visible", "near", "short"))
    window = band("window")

    with warnings.catch_warnings(action="ignore"):  # of bands that are all missing
        bright, warm = visible > 0.3, ~(window < _MIDDLE_CLOUD_K)
        icy, clear = bright & (short < 0.3 * visible), warm & (visible <= 0.3)
        classes = (
            window < _HIGH_CLOUD_K,
            ~warm & (window >= _HIGH_CLOUD_K),
            bright & ~icy & warm,  # low cloud
            icy & ~(window < _HIGH_CLOUD_K),  # snow and sea ice
            clear & (near < visible),  # water
            clear & (near >= visible) & (short < near),  # plants
            clear & (near >= visible) & (short >= near),  # bare ground
        )
        seen = np.isfinite(window) | np.isfinite(near)
        features = [pixels.sum(axis=(1, 2)) / seen.sum(axis=(1, 2)) for pixels in classes]
        for field in (near, (window - 200) / 100):
            steps = np.abs(np.diff(field, axis=1)), np.abs(np.diff(field, axis=2))
            roughness = sum(np.nanmean(step, axis=(1, 2)) for step in steps)
            spread = np.nanstd(field, axis=(1, 2))
            features += [np.nanmean(field, axis=(1, 2)), np.sqrt(spread), np.sqrt(roughness)]
    return np.nan_to_num(np.stack(features, axis=1), posinf=0).astype(np.float32)
