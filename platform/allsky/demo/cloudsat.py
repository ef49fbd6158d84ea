"""SYNTHETIC CloudSat orbits in the real file format, through the clouds of synthetic ABI scans."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from pyhdf.HDF import HC, HDF
from pyhdf.SD import SD, SDC
from pyhdf.VS import VS

from allsky.demo.abi import weather, write_scan
from allsky.sources.abi import FixedGrid
from allsky.sources.cloudsat import NO_LAYER_KM, OCEAN_ELEVATION, RADAR_AND_LIDAR
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE, SYNTHETIC_LABEL

_RAY_S, _LAYERS = 0.16, 10
_CORNER_PX, _GRID_LON = (3072, 6272), -137.0


def write_orbit(
    folder: Path,
    start: datetime,
    lon_lat: tuple[np.ndarray, np.ndarray],
    layers_km: np.ndarray,
    *,
    number: int = 1,
    elevation_m: np.ndarray | int = OCEAN_ELEVATION,
    quality: np.ndarray | int = 0,
    product: str = RADAR_AND_LIDAR,
) -> Path:
    """`layers_km` is (ray, layer, base and top), with NaN where there is no layer."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{start:%Y%j%H%M%S}_{number:05d}_CS_{product}_GRANULE_P1_R05_E00_F00.hdf"
    rays, layers, _ = layers_km.shape
    arrays = SD(str(path), SDC.WRITE | SDC.CREATE | SDC.TRUNC)
    arrays.attr(SYNTHETIC_ATTRIBUTE).set(SDC.CHAR8, SYNTHETIC_LABEL)
    for side, name in enumerate(("CloudLayerBase", "CloudLayerTop")):
        km = np.full((rays, _LAYERS), NO_LAYER_KM, np.float32)
        km[:, :layers] = np.nan_to_num(layers_km[..., side], nan=NO_LAYER_KM)
        array = arrays.create(name, SDC.FLOAT32, km.shape)
        array[:] = km
        array.endaccess()
    arrays.end()
    file = HDF(str(path), HC.WRITE)
    tables = VS(file)
    for name, kind, values in (
        ("UTC_start", HC.FLOAT32, [3600.0 * start.hour + 60 * start.minute + start.second]),
        ("Profile_time", HC.FLOAT32, _RAY_S * np.arange(rays)),
        ("Longitude", HC.FLOAT32, lon_lat[0]),
        ("Latitude", HC.FLOAT32, lon_lat[1]),
        ("DEM_elevation", HC.INT16, np.broadcast_to(elevation_m, rays)),
        ("Data_quality", HC.UINT8, np.broadcast_to(quality, rays)),
    ):
        tables.storedata(name, np.asarray(values).tolist(), kind, name, "")
    tables.end()
    file.close()
    return path


def write_overpass(folder: Path, time: datetime, *, seed: int = 0, size_px: int = 512) -> Path:
    """A scan, and an orbit that runs north through it. Returns the orbit's file.

    Colder cloud has a higher top, and brighter cloud is deeper. There is no parallax.
    """
    write_scan(folder, time, seed=seed, size_px=size_px, corner_px=_CORNER_PX, grid_lon=_GRID_LON)
    rows = np.arange(size_px - 1, 0, -1.0)
    columns = size_px * np.random.default_rng(seed).uniform(0.35, 0.65) + 0.2 * (rows - size_px / 2)
    under = rows.astype(int), np.rint(columns).astype(int)
    land, cloud, height = (field[under] for field in weather(size_px, seed))
    ground_km = np.where(land > 0.5, 2.4 * (land - 0.5), 0)
    top_km = 2 + 12 * height
    base_km = np.maximum(top_km * (1.3 - 1.2 * cloud), ground_km + 0.3)
    main = np.where(cloud > 0.4, [base_km, top_km], np.nan)
    low = np.where((cloud > 0.6) & (base_km > 3), [ground_km + 0.6, ground_km + 1.4], np.nan)
    return write_orbit(
        folder,
        time - timedelta(seconds=30),
        FixedGrid(_GRID_LON).lon_lat(rows + _CORNER_PX[0], columns + _CORNER_PX[1]),
        np.stack([main.T, low.T], axis=1),
        number=seed + 1,
        elevation_m=np.where(land > 0.5, 1000 * ground_km, OCEAN_ELEVATION).astype(int),
    )
