"""The table of runs."""

import math
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from allsky.report.document import Cell, Column, Table
from allsky.report.runs import League, Run, literal
from allsky.report.words import count, rough


def run_table(league: League, price_per_hour: float | None) -> Table:
    keys = _differing_settings(league.runs)
    columns = [
        Column("Run"),
        Column("State"),
        Column("Validation loss", sortable=league.comparable),
        *(Column(key, "{:.12g}".format) for key in keys),
        Column("Parameters", count),
        Column("Samples", count),
        Column("FLOPs", rough),
        Column("Samples/s", rough),
        Column("Data wait", "{:.0%}".format),
        Column("Device hours", rough),
        Column("Cost", rough),
        Column("Note"),
    ]
    best = league.ranked[0] if len(league.ranked) > 1 else None
    rows = []
    for run in league.runs:
        hours = run.device_hours
        measured = [
            run.parameters,
            run.metric("samples"),
            run.metric("flops"),
            _typical(run, "samples_per_s"),
            _typical(run, "data_wait_share"),
            hours,
            hours * price_per_hour if hours is not None and price_per_hour is not None else None,
        ]
        rows.append(
            [
                Cell(league.label(run)),
                Cell(run.state, style=run.state),
                Cell(run.metric("val_loss"), style="best" * (run is best)),
                *(Cell(_brief(run, key)) for key in keys),
                *map(Cell, measured),
                Cell(_note(run)),
            ]
        )
    table = Table(league.title, columns, rows, _caption(league), league.synthetic)
    return table.without_empty_columns()


def _differing_settings(runs: Sequence[Run]) -> list[str]:
    """One that only some kinds of model have does not differ for that alone."""
    values: dict[str, set[str]] = {}
    for run in runs:
        for key, value in run.settings.items():
            values.setdefault(key, set()).add(value)
    return sorted(key for key, found in values.items() if len(found) > 1)


def _brief(run: Run, key: str) -> float | str | None:
    if key not in run.settings:
        return None
    if key == "data.store":
        return " + ".join(PurePosixPath(store).name for store in run.stores)
    match value := literal(run.settings[key]):
        case None | bool():
            return {None: "unset", True: "yes", False: "no"}[value]
        case int() | float() if math.isfinite(value):
            return value
        case []:
            return "none"
        case [{"name": _}, *_]:
            return ", ".join(row["name"] for row in value)
    return run.settings[key]


def _typical(run: Run, metric: str) -> float | None:
    return float(np.mean(run.curves[metric].values)) if metric in run.curves else None


def _note(run: Run) -> str | None:
    # A run that resumed still has the reason for its last failure.
    current = run.state in ("failed", run.record.tags.get("status"))
    if current and (reason := run.record.tags.get("reason")):
        return reason
    return None if run.record.metrics else "Nothing was logged."


def _caption(league: League) -> str:
    if not league.comparable:
        terms = "These differ in their data or in what their loss measures, and are not ranked."
    elif fingerprint := league.runs[0].record.tags.get("data_fingerprint"):
        most = league.runs[0].setting("train.val_samples")
        what = f"Loss on {most:,} validation samples at most, of data" if most else "Data"
        terms = f"{what} {fingerprint[:8]}."
    else:
        terms = ""
    if _differing_settings(league.runs):
        terms += " Only the settings that differ are shown."
    if any(run.state != "finished" and run.metric("val_loss") for run in league.runs):
        terms += " A run that has not finished shows its latest loss, and is not ranked."
    return terms.strip()
