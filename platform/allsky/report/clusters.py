"""Drawing a store's clusters: where each lies, and some of its chips."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from allsky.files import staged
from allsky.report.figures import heading
from allsky.report.scales import MISSING_COLOUR

_PANEL_INCHES = 1.05
_KELVIN_RANGE = (200, 315)


@dataclass(frozen=True)
class Sheet:
    label: str
    lon_lat: np.ndarray
    colour: np.ndarray
    """(chip, y, x, 3)"""
    kelvin: np.ndarray
    """(chip, y, x), of the same chips."""


def draw_clusters(sheets: Sequence[Sheet], file: Path, title: str, *, synthetic: bool) -> None:
    """A row for each cluster, with all rows on the same scales."""
    chips = max(len(sheet.kelvin) for sheet in sheets)
    size = (_PANEL_INCHES * (2 * chips + 3.6), _PANEL_INCHES * len(sheets) + 1)
    figure = Figure(size, layout="constrained")
    figure.suptitle(heading(title, synthetic), parse_math=False, fontsize=11)
    rows = figure.subplots(
        len(sheets), 1 + 2 * chips, squeeze=False, width_ratios=[2] + [1] * 2 * chips
    )
    everywhere = np.concatenate([sheet.lon_lat for sheet in sheets], axis=1)
    greys = colormaps["gray_r"].with_extremes(bad=MISSING_COLOUR)
    for sheet, (atlas, *panels) in zip(sheets, rows, strict=True):
        atlas.scatter(*everywhere, s=3, color="0.85", rasterized=True)
        atlas.scatter(*sheet.lon_lat, s=4, color="crimson", rasterized=True)
        atlas.set_ylabel(sheet.label, fontsize=8)
        atlas.tick_params(labelsize=6, labelbottom=sheet is sheets[-1])
        for panel in panels:
            panel.set_axis_off()
        for number, (colour, kelvin) in enumerate(zip(sheet.colour, sheet.kelvin, strict=True)):
            panels[number].imshow(colour)
            drawn = panels[chips + number].imshow(kelvin, greys, clim=_KELVIN_RANGE)
    for column, caption in (
        (0, "longitude and latitude"),
        (1, "true colour"),
        (1 + chips, "infrared"),
    ):
        rows[0, column].set_title(caption, fontsize=9)
    figure.colorbar(drawn, ax=rows[:3, -1], label="11 µm (K)", aspect=12)
    with staged(file) as draft:
        figure.savefig(draft, dpi=100)
