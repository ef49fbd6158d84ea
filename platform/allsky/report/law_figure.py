"""Drawing a scaling law beside the runs that it was fitted to."""

from dataclasses import astuple
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, EngFormatter, LogLocator, NullFormatter

from allsky.files import staged
from allsky.studies.law import Estimate, Law

_MAX_CURVES = 8
_CURVE_POINTS = 40
_POINT = ["parameters", "samples", "loss"]
_COLOURS = ListedColormap(colormaps["viridis"](np.linspace(0, 0.88, 256)))
_short = EngFormatter(sep="", places=1)


def draw_law(
    law: Law,
    runs: pd.DataFrame,
    file: Path,
    title: str,
    *,
    synthetic: bool,
    held_out: pd.DataFrame | None = None,
) -> None:
    """Loss against FLOPs where they are known, and else against samples.

    Those of `runs` that the fit left out are crosses. `held_out` defaults to the law's own.
    """
    held_out = law.held_out_rows if held_out is None else held_out
    shown = pd.concat([law.rows, held_out])
    across = "flops" if "flops" in law.rows else "samples"
    sizes = shown["parameters"]
    colours = ScalarMappable(LogNorm(sizes.min() / 1.01, sizes.max() * 1.01), _COLOURS)
    figure = Figure((9.5, 5.8), layout="constrained")
    axes = figure.subplots()

    _draw_curves(axes, law, shown, across, colours)
    axes.scatter(
        law.rows[across], law.rows["loss"], 16, colours.to_rgba(law.rows["parameters"]), zorder=3
    )
    points = runs.reindex(columns=list({*_POINT, across})).astype(float)
    unused = ~pd.MultiIndex.from_frame(points[_POINT]).isin(pd.MultiIndex.from_frame(shown[_POINT]))
    left_out = points[unused & (np.isfinite(points) & (points > 0)).all(axis=1)]
    if len(left_out):
        axes.plot(left_out[across], left_out["loss"], "x", color="0.5", label="left out of the fit")
    if len(held_out):
        _draw_held_out(axes, law, held_out, across)
    if across == "flops":
        budgets = np.geomspace(shown["flops"].min(), shown["flops"].max(), _CURVE_POINTS)
        frontier = _values([law.optimum(max(flops, 1)).loss for flops in budgets])[0]
        if np.isfinite(frontier).any():
            axes.plot(budgets, frontier, "k--", linewidth=1.2, label="best for the compute")

    low, high = shown["loss"].min(), shown["loss"].max()
    margin = max(high / low, 1.02) ** 0.12
    axes.set(xscale="log", yscale="log", ylim=(low / margin, high * margin), ylabel="loss")
    axes.set_xlabel("training FLOPs" if across == "flops" else "samples seen")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 5 * low else AutoLocator())
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", fontsize=9, frameon=False)
    heading = f"SYNTHETIC DATA: {title}" if synthetic else title
    figure.suptitle(heading, parse_math=False, fontsize=12)
    axes.set_title(_caption(law, shown), fontsize=9)
    with staged(file) as draft:
        figure.savefig(draft, dpi=110)


def _values(estimates: list[Estimate]) -> np.ndarray:
    """Rows of values, lows and highs, with NaN for what is unknown."""
    return np.array([astuple(estimate) for estimate in estimates], float).T


def _draw_curves(
    axes: Axes, law: Law, shown: pd.DataFrame, across: str, colours: ScalarMappable
) -> None:
    """A curve and band for each size, or for a few of many; and for each data set, if it counts."""
    sizes = np.unique(shown["parameters"])
    if many := len(sizes) > _MAX_CURVES:
        wanted = np.geomspace(sizes[0], sizes[-1], _MAX_CURVES)
        sizes = np.unique(sizes[np.abs(np.log(sizes / wanted[:, None])).argmin(axis=1)])
    for size in sizes:
        own = shown[np.abs(np.log(shown["parameters"] / size)) <= (0.3 if many else 0)]
        per_sample = (own[across] / own["samples"]).median()
        samples = np.geomspace(
            own["samples"].min() / 1.3, own["samples"].max() * 1.3, _CURVE_POINTS
        )
        pools = own["distinct_samples"].unique()[:_MAX_CURVES] if law.R else [None]
        label, colour = f"{_short(size).replace('G', 'B')} parameters", colours.to_rgba(size)
        for number, distinct in enumerate(pools):
            value, low, high = _values([law.predict(size, seen, distinct) for seen in samples])
            axes.plot(samples * per_sample, value, color=colour, label=None if number else label)
            axes.fill_between(samples * per_sample, low, high, color=colour, alpha=0.15, lw=0)


def _draw_held_out(axes: Axes, law: Law, held_out: pd.DataFrame, across: str) -> None:
    value, low, high = _values([row.predicted for row in law.predict_rows(held_out)])
    place = held_out[across]
    axes.errorbar(
        place, value, [value - low, high - value], fmt="_", color="k", capsize=4, label="predicted"
    )
    axes.plot(place, held_out["loss"], "*", color="crimson", mfc="none", ms=13, label="held out")


def _caption(law: Law, shown: pd.DataFrame) -> str:
    lines = [
        f"L = {law.E.value:.4g} + {law.A.value:.3g} / N^{law.alpha.value:.3f} "
        f"+ {law.B.value:.3g} / D^{law.beta.value:.3f}."
        + " Bands: 95% interval for a new run."
        * (law.E.low is not None)
    ]
    if "distinct_samples" in law.rows:
        distinct = shown["distinct_samples"]
        epochs = (shown["samples"] / distinct).dropna()
        pools = " to ".join(dict.fromkeys(f"{n:,.0f}" for n in (distinct.min(), distinct.max())))
        lines.append(f"{epochs.min():.3g} to {epochs.max():.4g} epochs of {pools} distinct samples")
    if law.R:
        lines[-1] += f". Repeats count for less (R = {law.R.value:.3g}): a curve per data set."
    if not law.determined:
        lines.append("THESE POINTS CANNOT DETERMINE THE LAW")
    return "\n".join(lines)
