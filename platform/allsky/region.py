"""A box of longitude and latitude, as users give it."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from allsky.errors import UserError


class Region(NamedTuple):
    """In degrees, with longitudes from −180 to 180. It spans the date line if west > east."""

    west: float = -180
    south: float = -90
    east: float = 180
    north: float = 90

    @classmethod
    def parse(cls, bbox: str | Sequence[float] | None) -> Self:
        """From `west,south,east,north`. Longitudes may run to 360, and None is the globe."""
        if bbox is None:
            return cls()
        parts = re.split(r"[,;\s]+", bbox.strip(" []()")) if isinstance(bbox, str) else bbox
        try:
            west, south, east, north = map(float, parts)
        except ValueError:
            raise UserError(f"--bbox takes WEST,SOUTH,EAST,NORTH in degrees, not {bbox}.") from None
        on_earth = -90 <= south < north <= 90 and all(-180 <= lon <= 360 for lon in (west, east))
        if not on_earth or west == east:
            raise UserError(
                f"--bbox {bbox} is no area on Earth. Give WEST,SOUTH,EAST,NORTH, with latitudes "
                "from −90 to 90 and the southern one first."
            )
        if east - west >= 360:
            return cls(-180, south, 180, north)
        return cls((west + 180) % 360 - 180, south, 180 - (180 - east) % 360, north)

    @property
    def width_degrees(self) -> float:
        return (self.east - self.west) % 360 or 360

    def contains(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        inside = (lon - self.west) % 360 <= self.width_degrees
        return inside & (lat >= self.south) & (lat <= self.north)
