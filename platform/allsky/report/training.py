"""Training curves, throughput and cost."""

from collections.abc import Iterator, Mapping

import numpy as np

from allsky.report.plots import GREYS, PALETTE, Clock, Mark, Panel, Plot, Series, spans_decades
from allsky.report.runs import League, Run
from allsky.report.words import plural
from allsky.tracking.curves import KEPT_POINTS, RATES, Curve

_PAGE_POINTS = 200_000
"""Of the training losses of all runs. The other curves add about as many again."""
_FEWEST_POINTS = 40
_MEANS = 60
_CLOCK_POINTS = 24
_DOTTED_BELOW = 20
_LABELS = {
    "loss": "training loss",
    "val_loss": "validation loss",
    "samples_per_s": "samples per second",
    "data_wait_share": "time waiting for data (%)",
}


def training_plots(
    league: League, colours: Mapping[Run, str], all_runs: int, price_per_hour: float | None
) -> Iterator[Plot]:
    runs = [run for run in league.runs if run.curves.keys() & _LABELS]
    if not runs:
        return
    points = min(KEPT_POINTS, max(_FEWEST_POINTS, _PAGE_POINTS // all_runs))
    shown, panels = set(runs[: len(PALETTE)]), []
    for metric, label in _LABELS.items():
        series = [
            Series(league.label(run), *curve, colours[run], mark, shown=run in shown)
            for run in runs
            if metric in run.curves
            for curve, mark in _lines(run, metric, points)
        ]
        if series:
            series.sort(key=lambda line: line.mark != "faint")
            rate = metric in RATES
            log_y = not rate and spans_decades(np.concatenate([line.y for line in series]))
            panels.append(Panel("step", label, series, log_y=log_y, from_zero=rate))
    caption = []
    if len(runs) > len(shown):
        which = "best" if league.ranked else "first"
        caption.append(f"The {which} {len(shown)} of {plural(len(runs), 'run')} are drawn.")
    if any(line.mark == "faint" for line in panels[0].series):
        caption.append(
            "Training loss: the mean of each stretch of steps and, faint, its lowest and highest "
            "values, so that spikes show."
        )
    clocks = {league.label(run): _clock(run) for run in runs}
    yield Plot(f"{league.title}: curves", panels, " ".join(caption), league.synthetic, clocks)
    if cost := _cost_plot(league, colours, price_per_hour):
        yield cost


def _lines(run: Run, metric: str, points: int) -> Iterator[tuple[Curve, Mark]]:
    curve, means = run.curves[metric], min(_MEANS, points // 4)
    if metric == "loss" and len(curve.steps) > 2 * means:
        yield curve.thinned(points), "faint"
        yield run.curves["mean_loss"].averaged(means), "line"
        return
    if metric in RATES:
        curve = curve.averaged(means)
        curve = Curve(curve.steps, curve.values * (100 if metric.endswith("share") else 1))
    elif metric == "val_loss":
        curve = curve.thinned(points // 4)
    yield curve, "joined" if len(curve.steps) < _DOTTED_BELOW else "line"


def _clock(run: Run) -> Clock:
    batch, samples, flops = run.setting("train.batch_size"), *map(run.metric, ("samples", "flops"))
    seconds = None
    if "train_seconds" in run.curves:
        steps, values = run.curves["train_seconds"].thinned(_CLOCK_POINTS)
        seconds = ([0, *steps.tolist()], [0, *values.round(3).tolist()])
    return Clock(batch, batch * flops / samples if batch and samples and flops else None, seconds)


def _cost_plot(
    league: League, colours: Mapping[Run, str], price_per_hour: float | None
) -> Plot | None:
    hours = {run: run.device_hours for run in league.ranked}
    costs = {
        "training FLOPs": {run: run.metric("flops") for run in league.ranked},
        "device hours": hours,
    }
    if price_per_hour:
        costs[f"cost, at {price_per_hour:g} for a device hour"] = {
            run: spent and spent * price_per_hour
            for run, spent in costs.pop("device hours").items()
        }
    panels, drawn = [], set(league.ranked[: len(PALETTE)])
    for label, by_run in costs.items():
        known = {run: cost for run, cost in by_run.items() if cost}
        series = [
            Series(
                league.label(run),
                [cost],
                [run.final_loss or 0],
                colours[run] if run in drawn else GREYS[2],
                "dots",
                in_legend=run in drawn,
            )
            for run, cost in known.items()
        ]
        if len(series) > 2:
            log_x = spans_decades(list(known.values()))
            panels.append(Panel(label, "final validation loss", series, log_x=log_x))
    caption = "A dot for each finished run."
    return Plot(f"{league.title}: cost", panels, caption, league.synthetic) if panels else None
