"""Synthetic MODIS granules with the real header and the real scan geometry."""

import re

import h5py
import numpy as np

from allsky.demo.modis import BAND_NAMES, along_orbit, orbit_frame
from support import real_data


def real_swath(time, lon, lat, heading, scans):
    """A real scan, with its bow tie, carried along an orbit through any point."""
    with h5py.File(real_data("modis/geolocation.h5")) as file:
        lons, lats = np.radians([file["lon_1km"][:], file["lat_1km"][:]], dtype=float)
        view_zenith = file["satz_1km"][:10]
    vectors = np.array([np.cos(lats) * np.cos(lons), np.cos(lats) * np.sin(lons), np.sin(lats)])
    first, second = vectors[:, :, 676:678].reshape(3, 2, -1).mean(axis=2).T
    up = first / np.linalg.norm(first)
    forward = second - up * (second @ up)
    forward /= np.linalg.norm(forward)
    scan = np.tensordot(np.array([up, forward, np.cross(forward, up)]), vectors[:, :10], 1)
    return along_orbit(scan, view_zenith, orbit_frame(lon, lat, heading), scans, time)


def real_header():
    """Each variable's scales and offsets in a real Terra granule."""
    text = real_data("modis/MOD021KM_attributes.txt").read_text()
    return {
        name: {
            key: [float(value) for value in values.split(",")]
            for key, values in re.findall(
                r"Float32 ((?:radiance|reflectance)_(?:scales|offsets)) (.*);",
                re.search(rf"    {name} {{(.*?)\n    }}", text, re.DOTALL)[1],
            )
        }
        for name in BAND_NAMES
    }


def with_counts(counts):
    """Variables under the real header, in which each band's counts are a little apart."""
    return {
        name: (np.array([counts + 10 * n for n in range(names.count(",") + 1)], np.uint16), header)
        for (name, names), header in zip(BAND_NAMES.items(), real_header().values(), strict=True)
    }


def in_daylight(where, solar_zenith=30):
    return where._replace(solar_zenith=np.full_like(where.lat, solar_zenith))


def distance_km(first, second):
    from pyproj import Geod

    return Geod(ellps="WGS84").inv(*first, *second)[2] / 1000
