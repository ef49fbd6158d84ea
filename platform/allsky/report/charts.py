"""A study's charts, as plots."""

from pathlib import Path

import pandas as pd

from allsky.report.plots import Panel, Plot, Series, colour, dodged, draw_plot, spans_decades
from allsky.report.words import metric_words
from allsky.studies.design import Chart


def draw_chart(chart: Chart, file: Path, title: str, *, synthetic: bool) -> None:
    draw_plot(chart_plot(chart, title, synthetic=synthetic), file)


def chart_plot(chart: Chart, title: str, *, synthetic: bool) -> Plot:
    """Each cell is a dot, and lines join their means."""
    bars = any(_bounds(y)[0] in chart.table for y in chart.ys)
    caption = "Each dot is a run." + " Bars: 95% intervals." * bars
    return Plot(title, [_panel(chart, y) for y in chart.ys], caption, synthetic)


def _bounds(column: str) -> list[str]:
    metric, slash, task = column.partition("/")
    return [f"{metric}_{end}{slash}{task}" for end in ("low", "high")]


def _panel(chart: Chart, y: str) -> Panel:
    table, x = chart.table, chart.table[chart.x]
    numeric = pd.api.types.is_numeric_dtype(x)
    categories = [] if numeric else list(dict.fromkeys(map(str, x)))
    groups = list(table.groupby(chart.series, sort=False)) if chart.series else [("", table)]
    series = []
    for number, (value, cells) in enumerate(groups):
        label = f"{chart.series} {value}" if isinstance(value, int | float) else str(value)
        places = cells[chart.x].to_numpy()
        if not numeric:
            places = dodged([categories.index(str(name)) for name in places], number, len(groups))
        low, high = _bounds(y)
        interval = (cells[low], cells[high]) if low in cells else None
        if numeric and chart.series:
            means = cells.groupby(chart.x)[y].mean()
            series.append(Series(label, means.index, means, colour(number)))
        series.append(Series(label, places, cells[y], colour(number), "dots", interval))
    metric, _, task = y.partition("/")
    if metric == "model":  # a method and its score, and not a score and its task
        metric, task = task, ""
    return Panel(
        chart.x,
        metric_words(metric),
        series,
        title=task,
        log_x=numeric and spans_decades(x),
        categories=categories,
    )
