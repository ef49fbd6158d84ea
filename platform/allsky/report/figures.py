"""Drawing pictures to image files."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from allsky.channels import CELSIUS, KELVIN, PERCENT, REFLECTANCE_FACTOR
from allsky.files import staged
from allsky.pictures import Picture

# As forecasters draw them: cloud is white, whether because it is bright or because it is cold.
_COLOUR_MAPS = {PERCENT: "gray", REFLECTANCE_FACTOR: "gray", KELVIN: "gray_r", CELSIUS: "gray_r"}
MISSING_COLOUR = "#6f8fb8"
_PANEL_INCHES = 2.2
_MAX_PANEL_PX = 1024
_MAX_ASPECT = 8  # a narrower swath is stretched to fill its panel


def _thinned(image: np.ndarray) -> np.ndarray:
    step = max(1, min(image.shape[:2]) // _MAX_PANEL_PX)
    return image[::step, ::step]


def heading(title: str, synthetic: bool) -> str:
    return f"SYNTHETIC DATA: {title}" if synthetic else title


def draw(picture: Picture, file: Path, title: str, *, synthetic: bool) -> None:
    """Write a picture in the format that the file's suffix names."""
    rows, columns = len(picture.strips), max(len(strip.images) for strip in picture.strips)
    width = max(6, _PANEL_INCHES * columns + 1.2)
    figure = Figure((width, _PANEL_INCHES * rows + 0.6), layout="constrained")
    figure.suptitle(
        f"{heading(title, synthetic)} (blue: missing or hidden)", parse_math=False, fontsize=11
    )
    for strip, axes in zip(
        picture.strips, figure.subplots(rows, columns, squeeze=False), strict=True
    ):
        images = {caption: _thinned(image) for caption, image in strip.images.items()}
        values = np.concatenate([image[np.isfinite(image)] for image in images.values()])
        low, high = np.percentile(values, [0.5, 99.5]) if values.size else (0, 1)
        colours = colormaps[_COLOUR_MAPS.get(strip.unit, "magma")]
        for panel in axes:
            panel.set_axis_off()
        for panel, (caption, image) in zip(axes, images.items(), strict=False):
            drawn = panel.imshow(
                image,
                colours.with_extremes(bad=MISSING_COLOUR),
                vmin=low,
                vmax=high,
                interpolation="nearest",
                aspect="auto"
                if max(image.shape[:2]) > _MAX_ASPECT * min(image.shape[:2])
                else None,
            )
            panel.set_title(caption, fontsize=9, parse_math=False)
        if image.ndim == 3:
            continue
        bar = figure.colorbar(drawn, ax=axes, shrink=0.9, aspect=14, pad=0.015)
        bar.set_label(f"{strip.channel} ({strip.unit})", parse_math=False)
    with staged(file) as draft:
        figure.savefig(draft, dpi=100)
