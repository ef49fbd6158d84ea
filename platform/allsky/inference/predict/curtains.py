"""Curtains along a line: chips centred on it, whose profiles are blended."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pyproj import Geod

from allsky.errors import UserError
from allsky.inference.predict.netcdf import Piece
from allsky.inference.predict.product import Image, Pixels, Product, Quality, mark
from allsky.inference.predict.tiling import Tiling, blend_across
from allsky.maps import FlatMap
from allsky.prepare.track import pixels_of, unit_vectors
from allsky.sources.ground import LATITUDE, LONGITUDE, Coordinate, Ground
from allsky.store.packing import CHIP_PX
from allsky.store.record import CURTAIN_PROFILES

Line = str | Sequence[Sequence[float]]
PROFILE_KM = 1.09
MAX_LINE_KM = 50_000

# CloudSat's daytime track, followed down an image, leans about this far to the right.
_TRACK_LEAN_DEGREES, _LEAN_TOLERANCE_DEGREES = 13, 20
_LATTICE_PX = 32
_EARTH = Geod(ellps="WGS84")


def profiles_along(line: Line) -> np.ndarray:
    """Longitude and latitude (2, profile), evenly spaced along geodesics between the points."""
    try:
        numbers = re.split(r"[,;\s]+", line.strip(" ,;")) if isinstance(line, str) else line
        lon, lat = np.array(numbers, float).reshape(-1, 2).T
    except ValueError:
        lon = lat = np.empty(0)
    if len(lon) < 2 or not ((abs(lat) <= 90) & (abs(lon) <= 360)).all():
        raise UserError(
            "--line takes two or more points in degrees, each with its longitude first: "
            '--line "-122,40 -121,36".'
        )
    headings, _, lengths_m = _EARTH.inv(lon[:-1], lat[:-1], lon[1:], lat[1:])
    starts_m = np.concatenate([[0], lengths_m.cumsum()])
    if not 2 * PROFILE_KM <= starts_m[-1] / 1000 <= MAX_LINE_KM:
        raise UserError(
            f"--line is {starts_m[-1] / 1000:,.1f} km long, and must be from {2 * PROFILE_KM:g} to "
            f"{MAX_LINE_KM:,} km."
        )
    along_m = np.arange(0, starts_m[-1], 1000 * PROFILE_KM)
    leg = np.searchsorted(starts_m, along_m, side="right") - 1
    return np.array(_EARTH.fwd(lon[leg], lat[leg], headings[leg], along_m - starts_m[leg])[:2])


@dataclass(frozen=True, eq=False)
class CurtainMapper:
    """Every scene gives a curtain on the same line, missing where the line is outside it."""

    product: Product
    overlap: float
    batch_size: int
    profiles: np.ndarray
    heights_km: Sequence[float]
    sees_track: bool

    @cached_property
    def _ground(self) -> Ground:
        height = {"standard_name": "altitude", "units": "km", "positive": "up", "axis": "Z"}
        distance = {"long_name": "distance along the line", "units": "km"}
        lon, lat = self.profiles
        coordinates = (
            Coordinate("height", "height", np.array(self.heights_km), height),
            Coordinate("distance", "distance", PROFILE_KM * np.arange(len(lon)), distance),
            Coordinate("lon", "distance", lon, LONGITUDE),
            Coordinate("lat", "distance", lat, LATITUDE),
        )
        return Ground((len(self.heights_km), len(lon)), ("height", "distance"), coordinates)

    def ground(self, image: Image) -> Ground:
        return self._ground

    def _tiling(self, profiles: int) -> Tiling:
        return Tiling(profiles, CURTAIN_PROFILES, CURTAIN_PROFILES, self.overlap)

    def tile_count(self, image: Image) -> int:
        return len(self._tiling(self.profiles.shape[1]))

    def pieces(
        self, groups: Sequence[Sequence[Image]], flat_map: FlatMap, workers: int
    ) -> Iterator[tuple[Image, Piece]]:
        (images,), tiles_run = groups, 0
        for image, piece in zip(images, flat_map(self._compute, images), strict=True):
            tiles_run += piece.tiles_run
            yield image, piece
        if not tiles_run:
            lon, lat = np.reshape(images[0].ground.landmarks, (2, -1))
            where = f"around {np.median(lon):.1f},{np.median(lat):.1f}" if len(lon) else "unplaced"
            raise UserError(
                f"The line never meets the imagery: {images[0].id} is {where}. Give each point's "
                "longitude first."
            )

    def _compute(self, image: Image) -> Iterator[Piece]:
        planes, (bins, count) = self.product.plane_count, self._ground.shape
        values = np.full((planes, bins, count), np.nan, np.float32)
        quality, tiles_run = np.zeros(count, np.uint8), 0
        with image.open() as pixels:
            track = self._track(pixels, image.ground.shape)
            inside = np.isfinite(track).all(axis=1)
            edges = np.flatnonzero(np.diff(inside, prepend=False, append=False)).reshape(-1, 2)
            for run in (slice(start, stop) for start, stop in edges if stop - start > 1):
                tiling = self._tiling(run.stop - run.start)
                outputs = self._outputs(pixels, image, tiling, track[run], quality[run])
                values[..., run] = blend_across(tiling, outputs, (planes, bins))
                tiles_run += len(tiling)
        quality |= self.product.judge_sun(image.time, *self.profiles)
        gaps = np.zeros(len(self.product.inputs), int)
        yield Piece(
            0, values, np.tile(quality, (bins, 1)), None, self.tile_count(image), tiles_run, gaps
        )

    def _track(self, pixels: Pixels, shape: tuple[int, int]) -> np.ndarray:
        """Each profile's row and column, or NaN. A coarse lattice says where to look."""
        lattice = np.meshgrid(*(np.arange(0, side, _LATTICE_PX) for side in shape), indexing="ij")
        vectors = np.nan_to_num(unit_vectors(*pixels.lon_lat(*lattice)))
        found, reach_px = [], CHIP_PX // 2 + 2 * _LATTICE_PX
        for part in np.array_split(self.profiles, self.profiles.shape[1] // 64 + 1, axis=1):
            nearest = (vectors @ unit_vectors(*part[:, part.shape[1] // 2])).argmax()
            rows, columns = (
                np.arange(max(0, at - reach_px), min(side, at + reach_px))
                for at, side in zip((axis.flat[nearest] for axis in lattice), shape, strict=True)
            )
            patch = pixels.lon_lat(*np.meshgrid(rows, columns, indexing="ij"))
            found.append(np.transpose(pixels_of(*patch, *part)) + np.array([rows[0], columns[0]]))
        return np.concatenate(found)

    def _outputs(
        self, pixels: Pixels, image: Image, tiling: Tiling, track: np.ndarray, quality: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each window's (plane, height, profile). Adds its flags to `quality`."""
        beyond = np.arange(1, tiling.padded_px - len(track) + 1)[:, None]
        track = np.concatenate([track, track[-1] + beyond * np.diff(track, axis=0).mean(axis=0)])
        for start in range(0, len(tiling), self.batch_size):
            batch = range(len(tiling))[start : start + self.batch_size]
            windows = [tiling.covered(number) for number in batch]
            # In training, profiles run down the image.
            orders = [1 if track[w][0, 0] <= track[w][-1, 0] else -1 for w in windows]
            cut = (
                self._chip(pixels, image.ground.shape, track[window][::order])
                for window, order in zip(windows, orders, strict=True)
            )
            chips, places, bits = zip(*cut, strict=True)
            for n, output in enumerate(self.product.run(chips, places)):
                quality[windows[n]] |= bits[n][:: orders[n]][: len(quality[windows[n]])]
                yield batch[n], output[:, :: orders[n]].swapaxes(1, 2)

    def _chip(
        self, pixels: Pixels, shape: tuple[int, int], track: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The chip around a window's middle, the track within it, and each profile's quality."""
        middle = track[CURTAIN_PROFILES // 2].round().astype(int)
        corner = middle.clip(0, np.subtract(shape, 1)) - CHIP_PX // 2
        (top, left), (bottom, right) = corner.clip(min=0), np.minimum(corner + CHIP_PX, shape)
        seen = pixels.read(int(top), int(bottom))[..., left:right]
        padding = np.transpose([(top, left) - corner, corner + CHIP_PX - (bottom, right)])
        chip = np.pad(seen, [(0, 0), *padding], "symmetric")
        places = (track - corner).astype(np.float32)

        under = places.round().astype(int)
        rows, columns = under.clip(0, CHIP_PX - 1).T
        bits = self.product.judge(chip[:, None, rows, columns])[0]
        bits |= mark(((under < 0) | (under >= CHIP_PX)).any(axis=1), Quality.MISSING)
        bits |= mark(padding.any(), Quality.PADDED)
        down_px, right_px = track[-1] - track[0]
        lean = np.degrees(np.arctan2(right_px, down_px))
        askew = abs(lean - _TRACK_LEAN_DEGREES) > _LEAN_TOLERANCE_DEGREES
        return (
            chip,
            places,
            bits | mark(askew & (not self.sees_track), Quality.LINE_UNLIKE_TRAINING),
        )
