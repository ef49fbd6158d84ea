"""Plots as plain data, which the page draws with plotly and files get from matplotlib."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, FuncFormatter, LogLocator, NullFormatter
from numpy.typing import ArrayLike

from allsky.files import staged
from allsky.report.figures import heading

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a4c93", "#8c6d31")
"""The first six are Okabe and Ito's, which colour-blind readers can tell apart."""
GREYS = ("#3d3d3d", "#8a8a8a", "#b5b5b5", "#5f7078")

Mark = Literal[
    "line", "faint", "dashes", "dots", "joined", "joined dashes", "crosses", "stars", "bars"
]
_FORMATS = {
    "line": "-",
    "faint": "-",
    "dashes": "--",
    "dots": "o",
    "joined": "o-",
    "joined dashes": "o--",
    "crosses": "x",
    "stars": "*",
    "bars": "_",
}
_MOST_COLUMNS = 3
_LOGARITHMIC_FROM_RATIO = 4


@dataclass(frozen=True)
class Series:
    label: str
    """Those of one label share an entry in the legend."""
    x: ArrayLike
    y: ArrayLike
    colour: str
    mark: Mark = "line"
    interval: tuple[ArrayLike, ArrayLike] | None = None
    """Lows and highs: a band around a plain line, and else bars."""
    shown: bool = True
    """If not, the page has it switched off, and files leave it out."""
    in_legend: bool = True


@dataclass(frozen=True)
class Panel:
    x_label: str
    y_label: str
    series: list[Series]
    title: str = ""
    log_x: bool = False
    log_y: bool = False
    from_zero: bool = False
    y_range: tuple[float, float] | None = None
    categories: Sequence[str] = ()
    """The names of x = 0, 1, 2 and so on."""


@dataclass(frozen=True)
class Clock:
    """What a run's steps come to."""

    samples: float | None
    flops: float | None
    """Both for one step."""
    seconds: tuple[list[int], list[float]] | None
    """Some steps, and the time by then."""


@dataclass(frozen=True)
class Plot:
    """Panels with one legend."""

    title: str
    panels: list[Panel]
    caption: str = ""
    synthetic: bool = False
    clocks: dict[str, Clock] = field(default_factory=dict)
    """By label, if x is in steps and the reader may choose another measure."""


def colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def pale(strong: str) -> str:
    """Opaque, since many translucent lines add up to a dark one."""
    red, green, blue = (0.6 + 0.4 * part for part in to_rgb(strong))
    return to_hex((red, green, blue))


def spans_decades(values: ArrayLike) -> bool:
    """Whether a logarithmic axis suits them."""
    array = np.asarray(values, float)
    array = array[np.isfinite(array)]
    return bool(array.size and 0 < _LOGARITHMIC_FROM_RATIO * array.min() <= array.max())


def dodged(places: ArrayLike, number: int, count: int, gap: float = 0.16) -> np.ndarray:
    """One of several series at the same places, moved so that their bars stay apart."""
    return np.asarray(places, float) + (number - (count - 1) / 2) * gap * min(1, 4.5 / count)


def draw_plot(plot: Plot, file: Path) -> None:
    """In the format that the file's suffix names."""
    count = len(plot.panels)
    columns = 2 if count == 4 else min(count, _MOST_COLUMNS)
    rows = math.ceil(count / columns)
    width, height = (8.5, 5.2) if count == 1 else (3.6 * columns + 1.6, 2.9 * rows + 0.9)
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(_plain(heading(plot.title, plot.synthetic)), fontsize=12)
    entries: dict[str, Line2D] = {}
    for number, panel in enumerate(plot.panels, start=1):
        axes = figure.add_subplot(rows, columns, number)
        _draw_panel(axes, panel)
        # Not through the lines' own labels: matplotlib hides those that begin with "_".
        for series in (series for series in panel.series if series.shown):
            line = _draw_series(axes, series)
            if series.label and series.in_legend and series.mark != "faint":
                entries.setdefault(series.label, line)
        if panel.y_range or panel.from_zero:
            axes.set(ylim=panel.y_range or (0, None))
    if entries:
        labels = [_plain(textwrap.fill(label, 30)) for label in entries]
        figure.legend(
            list(entries.values()), labels, loc="outside right center", fontsize=8, frameon=False
        )
    if plot.caption:
        figure.supxlabel(_plain(textwrap.fill(plot.caption, int(15 * width))), fontsize=8)
    with staged(file) as draft:
        figure.savefig(draft, dpi=110)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    axes.set(xlabel=_plain(panel.x_label), ylabel=_plain(panel.y_label))
    axes.set_title(_plain(panel.title), fontsize=10)
    for axis, logarithmic, side in ((axes.xaxis, panel.log_x, "x"), (axes.yaxis, panel.log_y, "y")):
        values = [np.asarray(getattr(s, side), float) for s in panel.series if s.shown]
        positive = np.concatenate([[], *values])
        positive = positive[positive > 0]
        if logarithmic and positive.size:
            axes.set(**{f"{side}scale": "log"})
            ratio = positive.max() / positive.min()
            subs = (1,) if ratio > 100 else (1, 2, 5)
            axis.set_major_locator(LogLocator(subs=subs) if ratio > 4 else AutoLocator())
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
    if names := panel.categories:
        rotation = 90 if sum(map(len, names)) > 30 else 0
        axes.set_xticks(range(len(names)), map(_plain, names), fontsize=8, rotation=rotation)
        axes.set_xlim(-0.5, len(names) - 0.5)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_series(axes: Axes, series: Series) -> Line2D:
    x, y = np.asarray(series.x, float), np.asarray(series.y, float)
    size = {"stars": 11, "bars": 9}.get(series.mark, 4)
    (line,) = axes.plot(x, y, _FORMATS[series.mark], color=series.colour, ms=size, lw=1.2)
    if series.mark == "faint":
        line.set(color=pale(series.colour), lw=0.7)
    if series.interval:
        low, high = np.array(series.interval, float)
        if series.mark in ("line", "dashes"):
            axes.fill_between(x, low, high, color=series.colour, alpha=0.15, lw=0)
        else:
            axes.vlines(x, low, high, series.colour, lw=1)
    return line


def _plain(text: str) -> str:
    return text.replace("$", r"\$")
