"""A scaling law beside the runs that it was fitted to."""

from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from allsky.report.plots import GREYS, Panel, Plot, Series, draw_plot
from allsky.report.words import count
from allsky.studies.law import Estimate, Law

_MAX_CURVES = 8
_CURVE_POINTS = 40
_POINT = ["parameters", "samples", "loss"]
_HELD_OUT_COLOUR = "#dc143c"
_FRONTIER = "best for the compute"


def draw_law(law: Law, runs: pd.DataFrame, file: Path, title: str, *, synthetic: bool) -> None:
    draw_plot(law_plot(law, runs, title, synthetic=synthetic), file)


def law_plot(law: Law, runs: pd.DataFrame, title: str, *, synthetic: bool) -> Plot:
    """Loss against FLOPs where they are known, and else against samples.

    Those of `runs` that the fit left out are crosses.
    """
    held_out = law.held_out_rows
    shown = pd.concat([law.rows, held_out])
    across = "flops" if "flops" in law.rows else "samples"
    series = list(_sizes(law, shown, across))

    points = runs.reindex(columns=list({*_POINT, across})).astype(float)
    unused = ~pd.MultiIndex.from_frame(points[_POINT]).isin(pd.MultiIndex.from_frame(shown[_POINT]))
    left_out = points[unused & (np.isfinite(points) & (points > 0)).all(axis=1)]
    if len(left_out):
        series.append(
            Series("left out of the fit", left_out[across], left_out["loss"], GREYS[1], "crosses")
        )
    if across == "flops":
        budgets = np.geomspace(shown["flops"].min(), shown["flops"].max(), _CURVE_POINTS)
        frontier = _values([law.optimum(max(flops, 1)).loss for flops in budgets])[0]
        if np.isfinite(frontier).any():
            series.append(Series(_FRONTIER, budgets, frontier, GREYS[0], "dashes"))
    if len(held_out):
        value, low, high = _values([row.predicted for row in law.predict_rows(held_out)])
        series += [
            Series("predicted", held_out[across], value, GREYS[0], "bars", (low, high)),
            Series("held out", held_out[across], held_out["loss"], _HELD_OUT_COLOUR, "stars"),
        ]

    lowest, highest = shown["loss"].min(), shown["loss"].max()
    margin = max(highest / lowest, 1.02) ** 0.12
    panel = Panel(
        "training FLOPs" if across == "flops" else "samples seen",
        "loss",
        series,
        log_x=True,
        log_y=True,
        y_range=(lowest / margin, highest * margin),
    )
    return Plot(title, [panel], _caption(law, shown), synthetic)


def _values(estimates: list[Estimate]) -> np.ndarray:
    """Rows of values, lows and highs, with NaN for what is unknown."""
    return np.array([astuple(estimate) for estimate in estimates], float).T


def _nearest(sizes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return sizes[np.abs(np.log(sizes / wanted[:, None])).argmin(axis=1)]


def _sizes(law: Law, shown: pd.DataFrame, across: str) -> Iterator[Series]:
    """A curve and band for each size, or for a few of many; and for each data set, if it counts.

    Runs take the colour of the curve that is nearest in size.
    """
    sizes = np.unique(shown["parameters"])
    if many := len(sizes) > _MAX_CURVES:
        sizes = np.unique(_nearest(sizes, np.geomspace(sizes[0], sizes[-1], _MAX_CURVES)))
    curve_of_run = _nearest(sizes, law.rows["parameters"].to_numpy())
    for size, shade in zip(sizes, np.linspace(0, 0.85, len(sizes)), strict=True):
        own = shown[np.abs(np.log(shown["parameters"] / size)) <= (0.3 if many else 0)]
        per_sample = (own[across] / own["samples"]).median()
        samples = np.geomspace(
            own["samples"].min() / 1.3, own["samples"].max() * 1.3, _CURVE_POINTS
        )
        pools = own["distinct_samples"].unique()[:_MAX_CURVES] if law.R else [None]
        label, colour = f"{count(size)} parameters", to_hex(colormaps["viridis"](shade))
        for distinct in pools:
            value, low, high = _values([law.predict(size, seen, distinct) for seen in samples])
            yield Series(label, samples * per_sample, value, colour, "line", (low, high))
        fitted = law.rows[curve_of_run == size]
        yield Series(label, fitted[across], fitted["loss"], colour, "dots")


def _span(values: pd.Series, form: str) -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in (values.min(), values.max())))


def _caption(law: Law, shown: pd.DataFrame) -> str:
    lines = [] if law.determined else ["THESE POINTS CANNOT DETERMINE THE LAW."]
    lines.append(
        f"L = {law.E.value:.4g} + {law.A.value:.3g} / N^{law.alpha.value:.3f} "
        f"+ {law.B.value:.3g} / D^{law.beta.value:.3f}."
    )
    if "distinct_samples" in law.rows:
        distinct = shown["distinct_samples"]
        epochs = (shown["samples"] / distinct).dropna()
        lines.append(
            f"{_span(epochs, '.3g')} epochs of {_span(distinct, ',.0f')} distinct samples."
        )
    if law.R:
        lines.append(f"Repeats count for less (R = {law.R.value:.3g}): a curve per data set.")
    if law.E.low is not None:
        lines.append("Bands: 95% interval for a new run.")
    return " ".join(lines)
