"""SYNTHETIC scenes in the ABI L1b file format: random clouds over random land and sea.

They have the structure of real files and plausible values, and no scientific worth.
"""

from datetime import datetime, timedelta
from pathlib import Path

import netCDF4
import numpy as np
from scipy import special

from allsky.demo.noise import smooth_noise
from allsky.sources.abi_files import FULL_DISK_PX, PIXEL_RAD
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE, SYNTHETIC_LABEL

_FILL, _TOP_COUNT = 16383, 16382
_PLANCK_C1, _PLANCK_C2 = 1.191042e-5, 1.4387752  # for radiance per wavenumber

# Channel: resolution in km, solar irradiance, and the percent reflected by sea, land and cloud.
_REFLECTIVE = {
    1: (1, 2017.2, 8, 12, 75),
    2: (0.5, 1631.3, 4, 14, 75),
    3: (1, 957.1, 2, 28, 78),
    4: (2, 360.9, 0.1, 0.3, 15),
    5: (1, 242.5, 1, 24, 35),
    6: (2, 76.9, 0.5, 15, 25),
}
# Channel: wavelength in µm, and the warmest kelvin that the air lets through.
_THERMAL = {
    7: (3.9, 325),
    8: (6.19, 240),
    9: (6.95, 250),
    10: (7.34, 260),
    11: (8.5, 300),
    12: (9.61, 275),
    13: (10.35, 315),
    14: (11.2, 312),
    15: (12.3, 304),
    16: (13.3, 275),
}


def weather(size_px: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Land, cloud and the cloud's height, each from 0 to 1."""
    return (
        special.expit(12 * smooth_noise(size_px, 2.0, seed=0)),
        special.expit(2.5 * smooth_noise(size_px, 1.7, seed=2 * seed + 1) - 0.5),
        special.expit(1.5 * smooth_noise(size_px, 2.0, seed=2 * seed + 2)),
    )


def write_scan(
    folder: Path,
    time: datetime,
    *,
    seed: int = 0,
    size_px: int = 1024,
    corner_px: tuple[int, int] = (1280, 6272),
    satellite: str = "G17",
    grid_lon: float = -137.0,
) -> list[Path]:
    """Write the 16 files of a square scan, whose `corner_px` is in the 1 km full disk."""
    folder.mkdir(parents=True, exist_ok=True)
    land, cloud, height = weather(size_px, seed)
    kelvin = (288 + 18 * land) * (1 - cloud) + (280 - 70 * height) * cloud

    files = []
    for number in range(1, 17):
        if number in _REFLECTIVE:
            km, irradiance, of_sea, of_land, of_cloud = _REFLECTIVE[number]
            percent = (of_sea + (of_land - of_sea) * land) * (1 - cloud) + of_cloud * cloud
            radiance, brightest = percent / 100 * irradiance / np.pi, 1.3 * irradiance / np.pi
            constants = {"esun": irradiance, "earth_sun_distance_anomaly_in_AU": 1.0}
        else:
            km, (wavelength_um, warmest_k) = 2, _THERMAL[number]
            fk1, fk2 = _PLANCK_C1 * (1e4 / wavelength_um) ** 3, _PLANCK_C2 * 1e4 / wavelength_um
            seen_k = warmest_k - 8 * np.logaddexp(0, (warmest_k - kelvin) / 8)
            radiance, brightest = fk1 / np.expm1(fk2 / seen_k), fk1 / np.expm1(fk2 / 340)
            constants = {"planck_fk1": fk1, "planck_fk2": fk2, "planck_bc1": 0, "planck_bc2": 1}
        start, end = (f"{at:%Y%j%H%M%S}0" for at in (time, time + timedelta(seconds=30)))
        name = f"OR_ABI-L1b-RadM1-M6C{number:02d}_{satellite}_s{start}_e{end}_c{end}.nc"
        with netCDF4.Dataset(folder / name, "w") as file:
            _write_navigation(file, time, km, size_px, corner_px, grid_lon)
            _write_radiance(file, _resample(radiance, km), brightest, number in _REFLECTIVE)
            for constant, value in constants.items():
                file.createVariable(constant, "f4")[...] = value
        files.append(folder / name)
    return files


def _resample(field: np.ndarray, km: float) -> np.ndarray:
    if km < 1:
        return field.repeat(2, axis=0).repeat(2, axis=1)
    return field.reshape(len(field) // int(km), int(km), -1, int(km)).mean(axis=(1, 3))


def _write_navigation(
    file: netCDF4.Dataset,
    time: datetime,
    km: float,
    size_px: int,
    corner_px: tuple[int, int],
    grid_lon: float,
) -> None:
    file.setncatts(
        {
            "title": "SYNTHETIC ABI L1b Radiances",
            SYNTHETIC_ATTRIBUTE: SYNTHETIC_LABEL,
            "time_coverage_start": f"{time:%Y-%m-%dT%H:%M:%S}.0Z",
            "time_coverage_end": f"{time + timedelta(seconds=30):%Y-%m-%dT%H:%M:%S}.0Z",
            "spatial_resolution": f"{km}km at nadir",
        }
    )
    for axis, first_px, sign in zip("yx", corner_px, (-1, 1), strict=True):
        file.createDimension(axis, round(size_px / km))
        angles = file.createVariable(axis, "i2", axis)
        angles[:] = np.arange(round(size_px / km))
        angles.scale_factor = np.float32(sign * km * PIXEL_RAD)
        angles.add_offset = np.float32(sign * (first_px + km / 2 - FULL_DISK_PX / 2) * PIXEL_RAD)
        angles.units = "rad"
    file.createVariable("goes_imager_projection", "i4").setncatts(
        {
            "grid_mapping_name": "geostationary",
            "perspective_point_height": 35786023.0,
            "semi_major_axis": 6378137.0,
            "semi_minor_axis": 6356752.31414,
            "latitude_of_projection_origin": 0.0,
            "longitude_of_projection_origin": grid_lon,
            "sweep_angle_axis": "x",
        }
    )
    for name, value in {
        "nominal_satellite_subpoint_lat": 0,
        "nominal_satellite_subpoint_lon": grid_lon,
        "nominal_satellite_height": 35786.023,
        "yaw_flip_flag": 0,
    }.items():
        file.createVariable(name, "f4")[...] = value


def _write_radiance(
    file: netCDF4.Dataset, radiance: np.ndarray, brightest: float, reflective: bool
) -> None:
    offset = -brightest / 1000
    scale = (brightest - offset) / _TOP_COUNT
    chunk = min(226, len(radiance))
    variable = file.createVariable(
        "Rad", "i2", ("y", "x"), fill_value=_FILL, chunksizes=(chunk, chunk), zlib=True, complevel=1
    )
    variable[:] = np.rint((radiance - offset) / scale).clip(0, _TOP_COUNT).astype(np.int16)
    variable.setncatts(
        {
            "_Unsigned": "true",
            "scale_factor": np.float32(scale),
            "add_offset": np.float32(offset),
            "units": "W m-2 sr-1 um-1" if reflective else "mW m-2 sr-1 (cm-1)-1",
            "grid_mapping": "goes_imager_projection",
        }
    )
