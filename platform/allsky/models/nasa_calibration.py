"""The input of NASA's released cloud model.

Its makers calibrated every reflective ABI channel with C01's solar irradiance, and every infrared
one with C12's Planck constants. The weights need those numbers, so true values are taken back to
radiance and calibrated again in that way.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from allsky.channels import ABI, Channel, bands_of, locate
from allsky.models.card import Scaling
from allsky.sources.goes16 import PLANCK, SOLAR_IRRADIANCE

_THEIR_IRRADIANCE, _THEIR_SUN_DISTANCE_AU, _THEIR_PLANCK = 2017.0, 0.99, PLANCK["abi_c12"]
_THEIR_RANGES = {
    "abi_c07": (117.04327, 221.07022),
    "abi_c09": (152.00592, 224.44113),
    "abi_c10": (157.96591, 242.3326),
    "abi_c11": (176.15349, 307.42004),
    "abi_c12": (210.60493, 290.8879),
    "abi_c14": (210.52264, 343.72617),
    "abi_c15": (218.10147, 345.72894),
    "abi_c16": (225.9894, 323.5239),
}


def nasa_cloud_scaling() -> Scaling:
    """For the recalibrated values of ABI's 14 bands."""
    ranges = [_THEIR_RANGES.get(band.name, (band.low, band.high)) for band in bands_of(ABI)]
    return Scaling(offset=[low for low, _ in ranges], scale=[high - low for low, high in ranges])


class NasaCloudCalibration(nn.Module):
    """A chip carries no date, so the sun is taken to be at 1 AU."""

    gain: Tensor
    planck: Tensor

    def __init__(self, bands: Sequence[Channel]) -> None:
        super().__init__()
        names = [ABI[place] for place in locate(bands, bands_of(ABI), "NASA's cloud model")]
        per_irradiance = _THEIR_SUN_DISTANCE_AU**2 / _THEIR_IRRADIANCE
        constants = {
            "gain": [SOLAR_IRRADIANCE.get(name, 0) * per_irradiance for name in names],
            "planck": [PLANCK.get(name, _THEIR_PLANCK) for name in names],
        }
        for name, values in constants.items():
            per_channel = torch.tensor(values, device="cpu").movedim(0, -1)[..., None, None]
            self.register_buffer(name, per_channel, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        fk1, fk2, bc1, bc2 = self.planck
        radiance = fk1 / torch.expm1(fk2 / (bc1 + bc2 * x))
        their_fk1, their_fk2, their_bc1, their_bc2 = _THEIR_PLANCK
        kelvin = (their_fk2 / torch.log1p(their_fk1 / radiance) - their_bc1) / their_bc2
        return torch.where(self.gain > 0, x * self.gain, kelvin)
