"""SYNTHETIC granules in the MODIS 1 km L1B format, along a circular orbit.

They have the structure and scan geometry of real files, and no scientific worth.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import numpy as np
from pyhdf.SD import SD, SDC
from pyorbital.astronomy import sun_zenith_angle
from scipy import ndimage, special

from allsky.demo.noise import smooth_noise
from allsky.sources.modis_geolocation import FULL_WIDTH_PX, ROWS_PER_SCAN, Geolocation
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE, SYNTHETIC_LABEL

BAND_NAMES = {
    "EV_250_Aggr1km_RefSB": "1,2",
    "EV_500_Aggr1km_RefSB": "3,4,5,6,7",
    "EV_1KM_RefSB": "8,9,10,11,12,13lo,13hi,14lo,14hi,15,16,17,18,19,26",
    "EV_1KM_Emissive": "20,21,22,23,24,25,27,28,29,30,31,32,33,34,35,36",
}
_EMISSIVE_UM = (3.8, 4, 4, 4.1, 4.5, 4.5, 6.8, 7.3, 8.5, 9.7, 11, 12, 13.4, 13.7, 13.9, 14.2)
_EARTH_KM, _ORBIT_KM, _NOISE_PX = 6371.0, 705.0, 1024
_TYPES = {"uint8": SDC.UINT8, "uint16": SDC.UINT16, "int16": SDC.INT16, "float32": SDC.FLOAT32}


def orbit_frame(lon: float, lat: float, heading: float) -> np.ndarray:
    """Unit vectors: up, forward and to the right, at a point of a track."""
    lon, lat, heading = np.radians([lon, lat, heading])
    up = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    east = np.array([-np.sin(lon), np.cos(lon), 0])
    forward = np.cos(heading) * np.cross(up, east) + np.sin(heading) * east
    return np.array([up, forward, np.cross(forward, up)])


def along_orbit(
    scan: np.ndarray, view_zenith: np.ndarray, frame: np.ndarray, scans: int, time: datetime
) -> Geolocation:
    """Repeat one scan, given as (3, row, x) in its own orbit frame, around the middle one's."""
    arc = (np.arange(scans) - (scans - 1) / 2)[:, None, None] * ROWS_PER_SCAN / _EARTH_KM
    up, forward, right = scan
    turned = (up * np.cos(arc) - forward * np.sin(arc), up * np.sin(arc) + forward * np.cos(arc))
    x, y, z = np.tensordot(frame.T, np.broadcast_arrays(*turned, right), 1).reshape(
        3, -1, up.shape[1]
    )
    lon, lat = np.degrees([np.arctan2(y, x), np.arcsin(z.clip(-1, 1))]).astype(np.float32)
    return Geolocation(lon, lat, sun_zenith_angle(time, lon, lat), np.tile(view_zenith, (scans, 1)))


def swath(
    time: datetime, lon: float, lat: float, heading: float = 192, scans: int = 203
) -> Geolocation:
    """Centred on a point. Scans widen and overlap towards the edges, as real ones do."""
    across = (np.arange(FULL_WIDTH_PX) - (FULL_WIDTH_PX - 1) / 2) / _ORBIT_KM
    zenith = np.arcsin((1 + _ORBIT_KM / _EARTH_KM) * np.sin(across))
    range_km = _EARTH_KM * np.sin(zenith - across) / np.sin(across)
    ahead = (np.arange(ROWS_PER_SCAN)[:, None] - 4.5) * range_km / _ORBIT_KM / _EARTH_KM
    up, right = (part(zenith - across) * np.cos(ahead) for part in (np.cos, np.sin))
    view_zenith = np.tile(np.degrees(np.abs(zenith)), (ROWS_PER_SCAN, 1))
    scan = np.array([up, np.sin(ahead), right])
    return along_orbit(scan, view_zenith, orbit_frame(lon, lat, heading), scans, time)


@cache
def _noise(seed: int) -> np.ndarray:
    return smooth_noise(_NOISE_PX, 1.6, seed)


def _planck(kelvin: np.ndarray | float, wavelength_um: float) -> np.ndarray:
    return 1.191042e8 / wavelength_um**5 / np.expm1(14387.75 / wavelength_um / kelvin)


def weather(where: Geolocation, seed: int = 0) -> dict[str, tuple[np.ndarray, dict]]:
    """Each variable's counts and calibration, for random clouds over random land and sea."""
    ground = np.array([where.lat, where.lon]) * 50
    land, cloud, height = (
        special.expit(
            sharpness * ndimage.map_coordinates(_noise(n), ground, order=1, mode="grid-wrap")
        )
        for n, sharpness in ((0, 12), (2 * seed + 1, 3), (2 * seed + 2, 1.5))
    )
    kelvin = (288 + 18 * land) * (1 - cloud) + (280 - 70 * height) * cloud
    sun = np.cos(np.radians(where.solar_zenith)).clip(min=0)
    variables = {}
    for variable, names in BAND_NAMES.items():
        if variable.endswith("Emissive"):
            kind, scales = "radiance", [float(_planck(340, um)) / 30_000 for um in _EMISSIVE_UM]
            values = (_planck(kelvin, um) for um in _EMISSIVE_UM)
        else:
            kind, scales = "reflectance", [4e-5] * len(names.split(","))
            of_land = (0.1 + 0.2 * (n % 2) for n in range(len(scales)))
            values = (sun * ((0.04 + rise * land) * (1 - cloud) + 0.8 * cloud) for rise in of_land)
        counts = np.array([v / s + 316.5 for v, s in zip(values, scales, strict=True)], np.uint16)
        variables[variable] = (
            counts,
            {f"{kind}_scales": scales, f"{kind}_offsets": [316.0] * len(scales)},
        )
    return variables


def write_granule(
    folder: Path,
    time: datetime,
    where: Geolocation,
    variables: Mapping[str, tuple[np.ndarray, dict]] | None = None,
    *,
    product: str = "MOD021KM",
    version: str = "061.2020001000000",
) -> Path:
    """Write L1B, compressed as the archive's is, or with `product` MOD03 its geolocation."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{product}.A{time:%Y%j.%H%M}.{version}.hdf"
    file = SD(str(path), SDC.WRITE | SDC.CREATE | SDC.TRUNC)
    file.attr(SYNTHETIC_ATTRIBUTE).set(SDC.CHAR8, SYNTHETIC_LABEL)
    file.attr("CoreMetadata.0").set(SDC.CHAR8, _metadata(product, time))
    is_l1b = product.endswith("1KM")
    lon, lat, solar_zenith, view_zenith = (f[2::5, 2::5] if is_l1b else f for f in where)
    for name, degrees in (("Longitude", lon), ("Latitude", lat)):
        _add(file, name, np.nan_to_num(degrees, nan=-999).astype(np.float32), -999)
    angles = {"SolarZenith": solar_zenith, "SensorZenith": view_zenith}
    for name, degrees in (angles | {"SolarAzimuth": 0 * lon, "SensorAzimuth": 0 * lon}).items():
        hundredths = np.nan_to_num(np.rint(100 * degrees), nan=-32767).astype(np.int16)
        _add(file, name, hundredths, -32767, scale_factor=0.01)
    for name, (counts, attributes) in (variables or weather(where)).items() if is_l1b else ():
        described = {"band_names": BAND_NAMES[name], "valid_range": [0, 32767], **attributes}
        uncertainty = np.where(counts > 32767, 15, 2).astype(np.uint8)
        _add(file, name, counts, 65535, **described)
        _add(file, f"{name}_Uncert_Indexes", uncertainty, 255)
        if described["band_names"].endswith(",26"):
            _add(file, "EV_Band26", counts[-1], 65535)
            _add(file, "EV_Band26_Uncert_Indexes", uncertainty[-1], 255)
    file.end()
    return path


def _add(file: SD, name: str, values: np.ndarray, fill: float, **attributes: object) -> None:
    variable = file.create(name, _TYPES[values.dtype.name], values.shape)
    variable.setfillvalue(fill)
    variable.setcompress(SDC.COMP_DEFLATE, 1)
    for key, value in attributes.items():
        setattr(variable, key, value)
    variable[:] = values
    variable.endaccess()


def _metadata(product: str, time: datetime) -> str:
    end = time + timedelta(minutes=5)
    groups = {
        "COLLECTIONDESCRIPTIONCLASS": {"SHORTNAME": product},
        "RANGEDATETIME": {
            f"RANGE{edge}{part}": f"{at:{form}}"
            for edge, at in (("BEGINNING", time), ("ENDING", end))
            for part, form in (("DATE", "%Y-%m-%d"), ("TIME", "%H:%M:%S.%f"))
        },
    }
    lines = ["GROUP = INVENTORYMETADATA"]
    for group, objects in groups.items():
        lines.append(f"GROUP = {group}")
        for name, value in objects.items():
            lines += [f"OBJECT = {name}", f'VALUE = "{value}"', f"END_OBJECT = {name}"]
        lines.append(f"END_GROUP = {group}")
    return "\n".join([*lines, "END_GROUP = INVENTORYMETADATA", "END"])


def write_day(folder: Path, granules: int, scans: int = 203) -> list[Path]:
    """Daylit granules, four to a pass, on passes that overlap away from the equator."""
    files = []
    for number in range(granules):
        orbit, step = divmod(number, 4)
        time = datetime(2000, 6, 1, 10, 30) + timedelta(minutes=100 * orbit + 5 * step)
        arc_degrees = step * scans * ROWS_PER_SCAN / 111.2
        where = swath(time, 10 - 25 * orbit, 50 - arc_degrees, heading=180, scans=scans)
        files.append(write_granule(folder, time, where, weather(where, seed=orbit)))
    return files
