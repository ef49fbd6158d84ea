"""Training curves, throughput and cost."""

from collections.abc import Iterator, Mapping

import numpy as np

from allsky.report.plots import PALETTE, Clock, Panel, Plot, Series, spans_decades
from allsky.report.runs import League, Run
from allsky.report.words import plural
from allsky.tracking.curves import KEPT_POINTS

_PAGE_POINTS = 200_000
"""Of the training losses of all runs. The other curves add about as many again."""
_FEWEST_POINTS = 40
_CLOCK_POINTS = 24
_PANELS = {
    # The metric, its label, its factor, and its share of the points that a training loss gets.
    "loss": ("training loss", 1, 1),
    "val_loss": ("validation loss", 1, 1 / 4),
    "samples_per_s": ("samples per second", 1, 1 / 4),
    "data_wait_share": ("time waiting for data (%)", 100, 1 / 4),
}


def training_plots(
    league: League, colours: Mapping[Run, str], all_runs: int, price_per_hour: float | None
) -> Iterator[Plot]:
    runs = [run for run in league.runs if run.curves]
    if not runs:
        return
    points = min(KEPT_POINTS, max(_FEWEST_POINTS, _PAGE_POINTS // all_runs))
    shown, panels = set(runs[: len(PALETTE)]), []
    for metric, (label, factor, share) in _PANELS.items():
        curves = {
            run: run.curves[metric].thinned(round(points * share))
            for run in runs
            if metric in run.curves
        }
        series = [
            Series(
                run.name,
                curve.steps,
                factor * curve.values,
                colours[run],
                "joined" if len(curve.steps) < 20 else "line",
                shown=run in shown,
            )
            for run, curve in curves.items()
        ]
        if series:
            values = np.concatenate([curve.values for curve in curves.values()])
            log_y = metric.endswith("loss") and spans_decades(values)
            panels.append(Panel("step", label, series, log_y=log_y))
    caption = []
    if len(runs) > len(shown):
        which = "best" if league.ranked else "first"
        caption.append(f"The {which} {len(shown)} of {plural(len(runs), 'run')} are drawn.")
    if any(len(run.curves["loss"].steps) >= points / 2 for run in runs if "loss" in run.curves):
        caption.append(
            "Long curves keep the lowest and highest value of each stretch, so no spike is lost."
        )
    if panels:
        clocks = {run.name: _clock(run) for run in runs}
        yield Plot(league.title, panels, " ".join(caption), league.synthetic, clocks)
    if cost := _cost_plot(league, colours, price_per_hour):
        yield cost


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
    panels = []
    for label, by_run in costs.items():
        known = {run: cost for run, cost in by_run.items() if cost}
        series = [
            Series(run.name, [cost], [run.final_loss or 0], colours[run], "dots")
            for run, cost in known.items()
        ]
        if len(series) > 1:
            log_x = spans_decades(list(known.values()))
            panels.append(Panel(label, "final validation loss", series, log_x=log_x))
    caption = "A dot for each finished run. Time is that of training steps, on all of its devices."
    return Plot(f"Cost of {league.title}", panels, caption, league.synthetic) if panels else None
