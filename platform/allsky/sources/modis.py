"""MODIS 1 km L1B granules, whole or subset, in percent and kelvin.

satpy calibrates, as a table of each band's counts. Its reader is not used: it refuses NASA's
subsets, and cannot keep saturated pixels without also taking dead detectors for saturated.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
from pyhdf.error import HDF4Error
from pyhdf.SD import SD
from satpy.readers.modis_l1b import calibrate_bt, calibrate_refl

from allsky.channels import MODIS, bands_of, channel, require_allowed
from allsky.errors import UnreadableFile
from allsky.sources.hdf4 import checking, inflate_arrays, read_planes, walk_headers
from allsky.sources.modis_files import Granule
from allsky.sources.modis_geolocation import (
    FULL_WIDTH_PX,
    ROWS_PER_SCAN,
    Geolocation,
    interpolate,
    read_samples,
)
from allsky.sources.scene import Convert, SceneReader, blaming
from allsky.sources.synthetic import SYNTHETIC_ATTRIBUTE

MAX_SCANS = 2000
"""A granule has 203, and an overhead pass of direct broadcast some 600."""

_VARIABLES = ("EV_250_Aggr1km_RefSB", "EV_500_Aggr1km_RefSB", "EV_1KM_RefSB", "EV_1KM_Emissive")
_TOP_COUNT, _FILL = 32767, 65535
_SATURATED, _OVER_RANGE, _NOT_AGGREGATED = 65533, 65529, 65528
_UNUSABLE_UNCERTAINTY = 15


@contextmanager
def _opened(path: Path, *, verified: bool = True) -> Iterator[SD]:
    with checking(walk_headers, path):
        pass
    with (
        blaming(path, HDF4Error, struct.error),
        checking(inflate_arrays, path) if verified else nullcontext(),
    ):
        file = SD(str(path))
        try:
            yield file
        finally:
            file.end()


def read_ties(granule: Granule) -> Geolocation:
    """A granule's own 5 km samples, which are enough to tell where it lies."""
    with _opened(granule.file, verified=False) as file:
        return read_samples(file)


def _calibration(name: str, attributes: dict, place: int) -> np.ndarray:
    """The value of every count, flags included."""
    counts = np.arange(_TOP_COUNT + 1, dtype=np.float32)
    table = np.full(_FILL + 1, np.nan, np.float32)
    if channel(name).reflective:
        table[: _TOP_COUNT + 1] = calibrate_refl(counts, attributes, place)
    else:
        # Noise makes the coldest tops' radiance negative, which has no temperature.
        counts = counts.clip(min=np.floor(attributes["radiance_offsets"][place]) + 1)
        table[: _TOP_COUNT + 1] = calibrate_bt(counts, attributes, place, name.split("_")[1])
    table[[_SATURATED, _OVER_RANGE]] = table[_TOP_COUNT]
    if name == "modis_2":  # its 250 m pixels saturate in bright cloud; elsewhere they are dead
        table[_NOT_AGGREGATED] = table[_TOP_COUNT]
    return table


class ModisReader(SceneReader):
    """A granule, or some of its scans. Counts are read at once, and calibrated when asked for."""

    rows_per_scan = ROWS_PER_SCAN
    set_aside: tuple[UnreadableFile, ...] = ()
    """A damaged MOD03, in whose place the granule's own samples were used."""

    def __init__(
        self, granule: Granule, allow_missing: Iterable[str] = (), scans: slice = slice(None)
    ) -> None:
        self.granule, self.id, self.time, self.grid = granule, granule.id, granule.time, None
        self.bands = bands_of(MODIS)
        self.counts: dict[str, np.ndarray] = {}
        self.tables: dict[str, np.ndarray] = {}
        with _opened(granule.file) as file:
            self.synthetic = SYNTHETIC_ATTRIBUTE in file.attributes()
            variables = [name for name in _VARIABLES if name in file.datasets()]
            *_, rows, self.width = file.select(variables[-1]).info()[2]
            if rows > MAX_SCANS * ROWS_PER_SCAN or self.width > FULL_WIDTH_PX:
                raise ValueError(f"{rows} × {self.width} pixels are too many for a 1 km granule")
            self._scans = slice(*scans.indices(rows // ROWS_PER_SCAN)[:2])
            self._rows = slice(self._scans.start * ROWS_PER_SCAN, self._scans.stop * ROWS_PER_SCAN)
            self.height, self._granule_rows = self._rows.stop - self._rows.start, rows
            for variable in variables:
                self._read_bands(file, variable)
        self.missing_channels = tuple(name for name in MODIS if name not in self.counts)
        require_allowed(self.missing_channels, allow_missing, str(granule.file))

    def _read_bands(self, file: SD, variable: str) -> None:
        attributes = file.select(variable).attributes()
        names = [f"modis_{number.strip()}" for number in attributes["band_names"].split(",")]
        wanted = {name: place for place, name in enumerate(names) if name in MODIS}
        places = list(wanted.values())
        if list(wanted) == ["modis_26"] and "EV_Band26" in file.datasets():
            variable, places = "EV_Band26", [0]  # the same, at a 15th of the cost
        counts, uncertainty = (
            read_planes(self.granule.file, file.select(variable + part), places, self._rows)
            for part in ("", "_Uncert_Indexes")
        )
        for (name, place), band, index in zip(wanted.items(), counts, uncertainty, strict=True):
            # Every flag also has the worst uncertainty, so flags speak for themselves.
            band[(index >= _UNUSABLE_UNCERTAINTY) & (band <= _TOP_COUNT)] = _FILL
            self.counts[name], self.tables[name] = band, _calibration(name, attributes, place)

    @cached_property
    def geolocation(self) -> Geolocation:
        if path := self.granule.geolocation_file:
            try:
                with _opened(path) as file:
                    if file.select("Latitude").info()[2] != [self._granule_rows, self.width]:
                        raise ValueError(f"its size is not that of {self.granule.file.name}")
                    return read_samples(file, self._rows)
            except UnreadableFile as error:
                self.set_aside = (error,)
        with _opened(self.granule.file) as file:
            return interpolate(file, self._scans, self.width)

    def observed(self) -> np.ndarray:
        """The pixels at which any band has a count that is no flag."""
        return reduce(np.minimum, self.counts.values()) <= _TOP_COUNT

    def read(self, name: str, top: int, bottom: int, convert: Convert = np.asarray) -> np.ndarray:
        if name not in self.counts:
            return convert(np.full((bottom - top, self.width), np.nan, np.float32))
        return convert(self.tables[name]).take(self.counts[name][top:bottom])

    def lon_lat(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = rows.astype(int), columns.astype(int)
        return self.geolocation.lon[pixels], self.geolocation.lat[pixels]

    def zeniths(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = rows.astype(int), columns.astype(int)
        return self.geolocation.solar_zenith[pixels], self.geolocation.view_zenith[pixels]
