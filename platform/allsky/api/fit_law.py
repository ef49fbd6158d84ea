"""Fitting a scaling law to a CSV of runs, or to a study."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from allsky.errors import UserError, listing
from allsky.files import absolute, home, picture_path
from allsky.studies import law as laws
from allsky.studies.cells import CELLS_FILE
from allsky.studies.law_rows import flagged
from allsky.studies.runs_table import read_runs


def fit_law(
    source: str | os.PathLike[str],
    *,
    budgets: Sequence[float] = (),
    drop_highest: int = 0,
    plot: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The law of a CSV, or of a study by its folder or name, with an optimum for each budget.

    `columns` names the table's column for a role, as in {"loss": "val_l1"}.
    """
    plot = picture_path(plot) if plot is not None else None
    file = _find_table(source)
    is_study = file.name == CELLS_FILE
    known = {role: role for role in ("parameters", "samples", "loss") if is_study}
    runs, notes = read_runs(file, known | dict(columns or {}))
    law = laws.fit_law(runs, drop_highest=drop_highest)
    synthetic = bool(flagged(runs, "synthetic").any())
    summary = law.summary(budgets)
    summary |= {"notes": notes + summary["notes"], "source": str(file), "synthetic": synthetic}
    if plot is not None:
        from allsky.report.law_figure import draw_law

        title = file.parent.name if is_study else file.name
        draw_law(law, runs, plot, title, synthetic=synthetic)
        summary["plot"] = str(plot)
    return summary


def _find_table(source: str | os.PathLike[str]) -> Path:
    path, studies = absolute(source), home() / "studies"
    for file in (path, path / CELLS_FILE, studies / source / CELLS_FILE):
        if os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for an overlong name)
            return file
    names = sorted(file.parent.name for file in studies.glob(f"*/{CELLS_FILE}"))
    raise UserError(
        f"{source} is not a CSV file, a folder with {CELLS_FILE} or the name of a study. "
        f"Studies: {listing(names) or 'none yet'}."
    )
