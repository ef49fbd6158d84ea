"""Drawing pictures to image files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from allsky.files import staged
from allsky.pictures import Picture, Strip
from allsky.report.scales import scale_for

if TYPE_CHECKING:
    from allsky.inference.evaluation import Curve

_PANEL_INCHES = 2.2
_CURVE_INCHES = 3.2
_MAX_PANEL_PX = 1024
_MAX_ASPECT = 8  # a narrower swath is stretched to fill its panel
_MOST_TICKS = 16


def _thinned(image: np.ndarray) -> np.ndarray:
    step = max(1, min(image.shape[:2]) // _MAX_PANEL_PX)
    return image[::step, ::step]


def heading(title: str, synthetic: bool) -> str:
    return f"SYNTHETIC DATA: {title}" if synthetic else title


def draw(
    picture: Picture, file: Path, title: str, *, synthetic: bool, curves: Sequence["Curve"] = ()
) -> None:
    """Write a picture, with any curves under it, in the format that the file's suffix names."""
    rows, columns = len(picture.strips), max(len(strip.images) for strip in picture.strips)
    heights = [_PANEL_INCHES * rows] + [_CURVE_INCHES] * bool(curves)
    width = max(6, _PANEL_INCHES * columns + 1.2)
    figure = Figure((width, sum(heights) + 0.6), layout="constrained")
    figure.suptitle(
        f"{heading(title, synthetic)} (blue: missing or hidden)", parse_math=False, fontsize=11
    )
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    panels = parts[0].subplots(rows, columns, squeeze=False)
    for strip, axes in zip(picture.strips, panels, strict=True):
        _draw_strip(strip, parts[0], axes)
    if curves:
        _draw_curves(curves, parts[1])
    with staged(file) as draft:
        figure.savefig(draft, dpi=100)


def _draw_strip(strip: Strip, figure: SubFigure, axes: Sequence[Axes]) -> None:
    images = {caption: _thinned(image) for caption, image in strip.images.items()}
    scale = scale_for(replace(strip, images=images))
    for panel in axes:
        panel.set_axis_off()
    for panel, (caption, image) in zip(axes, images.items(), strict=False):
        stretched = strip.top_km or max(image.shape[:2]) > _MAX_ASPECT * min(image.shape[:2])
        drawn = panel.imshow(
            image,
            scale.colours,
            scale.norm,
            interpolation="nearest",
            aspect="auto" if stretched else None,
            extent=(0, image.shape[1], 0, strip.top_km) if strip.top_km else None,
        )
        panel.set_title(caption, fontsize=9, parse_math=False)
        if strip.top_km:
            panel.set_axis_on()
            panel.set(xticks=[], ylabel="km" if panel is axes[0] else "")
            panel.tick_params(labelsize=8, labelleft=panel is axes[0])
    if image.ndim == 2:
        bar = figure.colorbar(drawn, ax=axes, shrink=0.9, aspect=14, pad=0.015)
        ticks = list(scale.ticks)[:: 1 + len(scale.ticks) // _MOST_TICKS]
        bar.set_ticks(ticks, labels=[scale.ticks[tick] for tick in ticks], parse_math=False)
        bar.minorticks_off()
        bar.set_label(strip.channel + f" ({strip.unit})" * bool(strip.unit), parse_math=False)


def _draw_curves(curves: Sequence["Curve"], figure: SubFigure) -> None:
    names = list(dict.fromkeys(curve.name for curve in curves))
    panels = dict(zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True))
    methods = list(dict.fromkeys(curve.method for curve in curves))
    for curve in curves:
        panel = panels[curve.name]
        panel.plot(curve.x, curve.y, f"C{methods.index(curve.method)}", label=curve.method)
        panel.set(xlabel=curve.x_label, ylabel=curve.y_label, xlim=(-0.02, 1.02))
        panel.grid(True, alpha=0.3)
    for text in panels[names[0]].legend(fontsize=8).get_texts():
        text.set_parse_math(False)
