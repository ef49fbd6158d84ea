"""Drawing a study's charts."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from allsky.files import staged
from allsky.report.figures import heading
from allsky.studies.design import Chart

_MOST_COLUMNS = 4
_LOGARITHMIC_FROM_RATIO = 4


def draw_chart(chart: Chart, file: Path, title: str, *, synthetic: bool) -> None:
    """Each cell is a dot, and lines join their means."""
    columns = min(len(chart.ys), _MOST_COLUMNS)
    rows = math.ceil(len(chart.ys) / columns)
    figure = Figure((max(6, 3 * columns), max(4, 2.4 * rows)), layout="constrained")
    figure.suptitle(heading(title, synthetic), parse_math=False)
    x = chart.table[chart.x]
    numeric = pd.api.types.is_numeric_dtype(x)
    table = chart.table if numeric else chart.table.assign(**{chart.x: x.map(_plain)})
    for number, y in enumerate(chart.ys, start=1):
        panel = figure.add_subplot(rows, columns, number)
        groups = table.groupby(chart.series, sort=False) if chart.series else [("", table)]
        for label, cells in groups:
            means = cells.groupby(chart.x, sort=numeric)[y].mean()
            (line,) = panel.plot(
                means.index, means, "-" if numeric and chart.series else " ", label=_plain(label)
            )
            panel.plot(cells[chart.x], cells[y], "o", color=line.get_color(), markersize=4)
            metric, slash, task = y.partition("/")
            if (low := f"{metric}_low{slash}{task}") in cells:
                panel.vlines(
                    cells[chart.x],
                    cells[low],
                    cells[f"{metric}_high{slash}{task}"],
                    line.get_color(),
                )
        if numeric and 0 < _LOGARITHMIC_FROM_RATIO * x.min() <= x.max():
            panel.set_xscale("log", subs=(2, 5))
            panel.xaxis.set_major_formatter("{x:g}")
            panel.xaxis.set_minor_formatter("{x:g}" if x.max() < 100 * x.min() else "")
        panel.set_xlabel(_plain(chart.x))
        panel.set_ylabel(_plain(y).replace("/", "\n"))
        panel.margins(x=0.05 if numeric else 0.25)
        panel.grid(alpha=0.3)
        if chart.series and number == 1:
            panel.legend(title=chart.series, fontsize=8)
    with staged(file) as draft:
        figure.savefig(draft, dpi=110)


def _plain(text: object) -> str:
    return str(text).replace("$", r"\$")
