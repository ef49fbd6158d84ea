"""GOES ABI scans on the 1 km grid, in percent and kelvin, read through satpy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask
import netCDF4
import numpy as np
import satpy
import xarray as xr
from pyorbital.astronomy import sun_zenith_angle
from pyorbital.orbital import get_observer_look

from allsky.channels import ABI, channel
from allsky.errors import UserError
from allsky.sources.abi_files import FULL_DISK_PX, PIXEL_RAD, Scan
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (OSError, RuntimeError, ValueError, KeyError, AttributeError) as error:
        reason = str(error).splitlines()[0][:100]
        raise UserError(
            f"{file} cannot be read: it is truncated or damaged. Download it again, or remove it "
            f"and allow its channel to be missing. ({reason})"
        ) from None


class AbiReader:
    """One scan, opened lazily so that a full disk can be read a strip at a time."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.synthetic = False
        self._bands = {name: self._open(name, file) for name, file in scan.files.items()}
        first = next(iter(self._bands.values()))
        self._orbit = first.attrs["orbital_parameters"]
        self.grid_lon: float = self._orbit["projection_longitude"]

        area, per_km = first.attrs["area"], 1000 / first.attrs["resolution"]
        self.height, self.width = round(area.height / per_km), round(area.width / per_km)
        self._area = area.copy(height=self.height, width=self.width)
        pixel_m = PIXEL_RAD * self._orbit["projection_altitude"]
        west_m, _, _, north_m = area.area_extent
        self.first_row = round(FULL_DISK_PX / 2 - north_m / pixel_m)
        self.first_column = round(FULL_DISK_PX / 2 + west_m / pixel_m)
        for name, band in self._bands.items():
            if not np.allclose(band.attrs["area"].area_extent, area.area_extent, atol=pixel_m / 4):
                raise UserError(
                    f"{scan.files[name]} covers other ground than the rest of scan {scan.id}. "
                    "Crop all of a scan's files alike, or use the originals."
                )

    def _open(self, name: str, file: Path) -> xr.DataArray:
        label = name.removeprefix("abi_").upper()
        # satpy's smallest chunks, 452 rows at 1 km: its default would read most of a full disk
        # for each strip.
        with _blaming(file), dask.config.set({"array.chunk-size": "4MiB"}):
            with netCDF4.Dataset(file) as header:
                self.synthetic |= SYNTHETIC_ATTRIBUTE in header.ncattrs()
            # Noise makes the coldest tops' radiance negative, which has no temperature.
            options = {"clip_negative_radiances": True}
            scene = satpy.Scene(filenames=[str(file)], reader="abi_l1b", reader_kwargs=options)
            scene.load([label])
            return scene[label]

    def read(self, name: str, top: int, bottom: int) -> np.ndarray:
        """Rows of a channel at 1 km: 2 km pixels repeated, and 0.5 km pixels averaged."""
        if name not in self._bands:
            return np.full((bottom - top, self.width), np.nan, np.float32)
        band = self._bands[name]
        with _blaming(self.scan.files[name]):
            if band.shape[0] > self.height:
                fine = band.data[2 * top : 2 * bottom].compute(scheduler="synchronous")
                rows = fine[::2] + fine[1::2]
                return (rows[:, ::2] + rows[:, 1::2]) / 4
            step = self.height // band.shape[0]
            coarse = band.data[top // step : -(-bottom // step)].compute(scheduler="synchronous")
        return coarse.repeat(step, axis=1).repeat(step, axis=0)[top % step :][: bottom - top]

    def locate(self, rows: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
        """Position and angles, in degrees, at pixel coordinates. They are NaN off the disk."""
        lon, lat = self._lon_lat(rows, columns)
        _, elevation = get_observer_look(
            self._orbit["satellite_nominal_longitude"],
            self._orbit["satellite_nominal_latitude"],
            self._orbit["satellite_nominal_altitude"] / 1000,
            self.scan.time,
            lon,
            lat,
            np.zeros_like(lon),
        )
        solar_zenith = sun_zenith_angle(self.scan.time, lon, lat)
        return {"lat": lat, "lon": lon, "solar_zenith": solar_zenith, "view_zenith": 90 - elevation}

    def _lon_lat(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        degrees = np.array(self._area.get_lonlat_from_array_coordinates(columns, rows))
        return np.where(np.isfinite(degrees), degrees, np.nan).reshape(2, *rows.shape)

    def scene(self) -> xr.DataArray:
        """The whole scan, in memory."""
        values = np.empty((len(ABI), self.height, self.width), np.float32)
        for place, name in enumerate(ABI):
            values[place] = self.read(name, 0, self.height)
        lon, lat = self._lon_lat(*np.indices((self.height, self.width), np.float32))
        return xr.DataArray(
            values,
            dims=("channel", "y", "x"),
            coords={
                "channel": list(ABI),
                "unit": ("channel", [channel(name).unit for name in ABI]),
                "lat": (("y", "x"), lat, {"units": "degrees_north"}),
                "lon": (("y", "x"), lon, {"units": "degrees_east"}),
                "time": self.scan.time,
            },
            name="values",
            attrs={"scan": self.scan.id, "synthetic": int(self.synthetic)},
        )
