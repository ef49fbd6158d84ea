"""Which rows of a table of runs a law can use, and whether they are enough."""

import numpy as np
import pandas as pd

from allsky.errors import UserError, listing

MAX_ROWS = 20_000
UNKNOWNS = 5
FRESH_EPOCHS = 4
"""Up to here repeated samples are nearly as good as new ones (Muennighoff et al. 2023)."""

_SAME_LEVEL = np.log(1.05)
_COUNTS = ("parameters", "samples", "flops", "distinct_samples")


def usable_rows(
    runs: pd.DataFrame, drop_highest: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The rows to fit and those held out, each with `epochs`, and notes on what is in neither."""
    if absent := [name for name in ("parameters", "samples", "loss") if name not in runs]:
        raise UserError(f"The table of runs lacks the columns {listing(absent)}.")
    if len(runs) > MAX_ROWS:
        raise UserError(
            f"The table has {len(runs):,} rows, and the limit is {MAX_ROWS:,}. "
            "Keep one row for each finished run or cooldown branch, not for each step."
        )
    numbers = [name for name in (*_COUNTS, "loss") if name in runs]
    rows = runs.assign(**runs[numbers].apply(pd.to_numeric, errors="coerce").astype(float))
    rows = rows.drop(columns=[n for n in _COUNTS[2:] if n in rows and rows[n].isna().all()])
    notes: list[str] = []

    def leave_out(unwanted: pd.Series | np.ndarray, reason: str) -> None:
        nonlocal rows
        if unwanted.any():
            notes.append(f"Left out {name_rows(rows[unwanted])}: {reason}.")
            rows = rows[~unwanted]

    if "status" in rows:
        status = rows["status"].astype("string").str.strip().str.lower().fillna("blank")
        others = listing(status[status != "finished"].unique())
        leave_out((status != "finished").to_numpy(bool), f"the status is {others}, not finished")
    leave_out(~np.isfinite(rows["loss"]), "the loss is blank or not finite (failed or diverged)")
    leave_out(rows["loss"] <= 0, "the loss is not above zero, as this law requires")
    for name in rows.columns.intersection(_COUNTS):
        wrong = ~rows[name].between(1e-9, 1e40)
        if name == "distinct_samples":
            wrong &= rows[name].notna()
        leave_out(wrong, f"{name} is blank, not above zero or absurdly large")
    same = list(rows.columns.intersection([*numbers, "run", "seed", "held_out"]))
    leave_out(rows.duplicated(same), "an earlier row is the same")

    rows = rows.assign(epochs=epochs_of(rows["samples"], rows.get("distinct_samples")))
    held = flagged(rows, "held_out")
    held_out, rows = rows[held], rows[~held]
    highest = rows["loss"].rank(method="first", ascending=False) <= drop_highest
    leave_out(highest, "the highest losses, as asked")
    if len(rows) < UNKNOWNS:
        shortage = f"A law has {UNKNOWNS} unknowns, which {len(rows)} usable rows cannot determine."
        advice = "It takes at least 3 sizes at 3 budgets each."
        raise UserError(" ".join([shortage, advice, *notes]))
    # Sorted, so that the order of a table does not change the bootstrap's draws.
    return rows.sort_values(["parameters", "samples", "loss"]), held_out, notes


def flagged(rows: pd.DataFrame, column: str) -> np.ndarray:
    """Where an optional column of yes and no says yes."""
    words = rows.reindex(columns=[column])[column].astype("string").str.strip().str.lower()
    return words.isin(["true", "yes", "1", "1.0"]).to_numpy(bool)


def epochs_of(samples: object, distinct_samples: object) -> np.ndarray:
    """At least 1, and 1 where the count of distinct samples is unknown."""
    return np.fmax(np.asarray(samples, float) / np.asarray(distinct_samples, float), 1)


def name_rows(rows: pd.DataFrame) -> str:
    """Such as "lines 4, 9", or "row 3" where the index has no name."""
    word = f"{rows.index.name or 'row'}{'s' * (len(rows) > 1)}"
    return f"{word} {listing(rows.index.sort_values())}"


def count_levels(values: pd.Series) -> int:
    """How many values differ by more than rounding."""
    count, last = 0, -np.inf
    for value in np.log(np.unique(values.dropna())):
        if value - last > _SAME_LEVEL:
            count, last = count + 1, value
    return count


def design_faults(rows: pd.DataFrame, unknowns: int = UNKNOWNS) -> list[str]:
    """Why no losses at all, measured at these sizes and budgets, could determine the law."""
    faults = [
        f"Too few {what}: {count}, where {which} need at least 3. Add more, far apart."
        for column, what, which in (
            ("parameters", "model sizes", "E, A and alpha"),
            ("samples", "data budgets", "E, B and beta"),
        )
        if (count := count_levels(rows[column])) < 3
    ]
    if faults:
        return faults
    cells = len(rows.drop_duplicates(["parameters", "samples"]))
    if cells <= unknowns:
        return [
            f"Too few pairs of size and budget: {cells}, for {unknowns} unknowns. Nothing is left "
            "over to test the fit. Train each size at 3 or more budgets."
        ]
    log_size, log_samples = np.log(rows["parameters"]), np.log(rows["samples"])
    unexplained = 1 - log_size.corr(log_samples) ** 2
    if unexplained < 0.05 and unexplained * log_samples.var() < 0.2**2:
        return [
            "Size and data are collinear: each follows from the other, so their effects cannot be "
            "told apart. Train each size at several budgets."
        ]
    return []
