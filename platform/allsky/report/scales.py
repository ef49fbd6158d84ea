"""The colour scales that each kind of field is usually drawn on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import BoundaryNorm, Colormap, ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from allsky.channels import CELSIUS, KELVIN, PERCENT, REFLECTANCE_FACTOR, VIL_LEVEL
from allsky.pictures import Strip

MISSING_COLOUR = "#6f8fb8"

# Cloud is white, whether because it is bright or because it is cold.
_CLOUD_MAPS = {PERCENT: "gray", REFLECTANCE_FACTOR: "gray", KELVIN: "gray_r", CELSIUS: "gray_r"}
# Radar runs from white for no echo through green, yellow and red to magenta. There is no blue,
# which marks what is missing. The edges include the levels that are scored.
_RADAR_COLOURS = (
    *("#fafafa", "#d3ecd0", "#8fd18a", "#3fa548", "#1b7330", "#f5e03c"),
    *("#f7a628", "#ea5c1f", "#c4161c", "#7d0d1e", "#d643c8"),
)
_CLASS_COLOURS = (
    *("#f4f4f4", "#3d3d3d", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#f0e442", "#6a4c93"),
    *("#8c6d31", "#7d0d1e", "#a6d854", "#999999"),
)
_RADAR_EDGES = {
    "dbz": (0, 5, 10, 20, 25, 30, 35, 40, 45, 50, 55, 60),
    VIL_LEVEL.lower(): (0, 16, 31, 59, 74, 100, 133, 160, 181, 200, 219, 255),
}


@dataclass(frozen=True)
class Scale:
    colours: Colormap
    norm: Normalize
    ticks: dict[float, str]

    def place(self, value: float) -> float:
        """From 0 at the low end of the colour bar to 1 at the high end."""
        if isinstance(self.norm, BoundaryNorm):
            edges = self.norm.boundaries
            return float(np.interp(value, edges, np.linspace(0, 1, len(edges))))
        return float(self.norm(value))


def scale_for(*strips: Strip) -> Scale:
    """One for all images of strips of the same quantity."""
    first = strips[0]
    if first.classes:
        # The palest goes to the first class or, in a map of errors, to what is right.
        order = sorted(first.classes, key="right".__ne__)
        colours = [_CLASS_COLOURS[order.index(c) % len(_CLASS_COLOURS)] for c in first.classes]
        return _stepped(colours, np.arange(len(colours) + 1) - 0.5, dict(enumerate(first.classes)))
    if not first.difference and (edges := _RADAR_EDGES.get(first.unit.lower())):
        return _stepped(_RADAR_COLOURS, edges, {edge: str(edge) for edge in edges[:-1]})
    values = np.concatenate([i[np.isfinite(i)] for s in strips for i in s.images.values()])
    low, high = first.limits or (np.percentile(values, [0.5, 99.5]) if values.size else (0, 1))
    if first.difference:
        low, high = -max(-low, high), max(-low, high)
    low, high = (low, high) if low < high else (low - 0.5, low + 0.5)
    name = "RdBu_r" if first.difference else _CLOUD_MAPS.get(first.unit, "magma")
    ticks = {float(t): f"{t:g}" for t in MaxNLocator(5).tick_values(low, high) if low <= t <= high}
    return Scale(colormaps[name].with_extremes(bad=MISSING_COLOUR), Normalize(low, high), ticks)


def _stepped(colours: Sequence[str], edges: ArrayLike, ticks: dict[float, str]) -> Scale:
    steps = ListedColormap(list(colours)).with_extremes(bad=MISSING_COLOUR)
    return Scale(steps, BoundaryNorm(edges, steps.N), ticks)
