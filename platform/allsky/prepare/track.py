"""Where points on the ground fall in an image."""

import numpy as np
from scipy.spatial import KDTree


def unit_vectors(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """(…, 3). These have no date line or pole."""
    lon, lat = np.radians(lon, dtype=float), np.radians(lat, dtype=float)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def degrees_of(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The longitude and latitude that vectors of any length point at."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))


class PixelFinder:
    """Inverts the positions (y, x) of an image's pixels, whatever its projection."""

    def __init__(self, lon: np.ndarray, lat: np.ndarray) -> None:
        self._ground = unit_vectors(lon, lat)
        self._placed = np.flatnonzero(np.isfinite(lon + lat))
        placed = self._ground.reshape(-1, 3)[self._placed]
        self._tree = KDTree(placed, balanced_tree=False, compact_nodes=False)

    def __call__(self, lon: np.ndarray, lat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fractional rows and columns, whole at pixels' centres, and NaN outside the image."""
        points, last = unit_vectors(lon, lat), np.array(self._ground.shape[:2]) - 1
        found = np.full((*lon.shape, 2), np.nan)
        known = np.isfinite(lon + lat) & bool(len(self._placed))
        _, nearest = self._tree.query(points[known])
        pixels = np.column_stack(np.divmod(self._placed[nearest], last[1] + 1))
        ground = self._ground[*pixels.T]

        def step(along: np.ndarray) -> np.ndarray:
            """From each pixel to the next, or from the one before where there is no next."""
            after, before = (self._ground[*(pixels + s * along).clip(0, last).T] for s in (1, -1))
            has_next = np.linalg.norm(after - ground, axis=1, keepdims=True) > 0
            return np.where(has_next, after - ground, ground - before)

        # Along the pixel's own two sides, and up.
        down, right = (step(along) for along in np.eye(2, dtype=int))
        duals = np.stack([np.cross(right, ground), np.cross(ground, down)], axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            offsets = np.einsum("nij,nj->ni", duals, points[known] - ground)
            offsets /= np.einsum("nj,nj->n", duals[:, 0], down)[:, None]
        places = pixels + offsets
        inside = ((places >= -0.5) & (places < last + 0.5) & (np.abs(offsets) < 2)).all(axis=1)
        inside &= np.einsum("nj,nj->n", points[known], ground) > 0  # and not at the antipodes
        found[known] = np.where(inside[:, None], places, np.nan)
        return found[..., 0], found[..., 1]


def pixels_of(
    image_lon: np.ndarray, image_lat: np.ndarray, lon: np.ndarray, lat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`PixelFinder`, for one set of points."""
    return PixelFinder(image_lon, image_lat)(lon, lat)
