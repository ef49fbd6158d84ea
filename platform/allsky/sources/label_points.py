"""A user's CSV of labelled points."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from allsky.errors import UserError, listing
from allsky.sources.tables import parse_times, read_cells
from allsky.store.layout import TIME_DTYPE

MAX_POINTS_BYTES = 128 << 20
"""Some two million points."""

_NAMES = {
    "lat": ("lat", "latitude", "decimallatitude", "latdeg"),
    "lon": ("lon", "long", "lng", "longitude", "decimallongitude", "londeg"),
    "date": ("date", "dateutc", "acqdate"),
    "time": ("time", "timeutc", "datetime", "datetimeutc", "timestamp", "validtime"),
    "split": ("split",),
    "label": ("label", "class", "value"),
}
_SPLIT_WORDS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
_HAS_A_DATE = r"\d{4}-?\d\d-?\d\d(?![\d.])|\d{1,4}[/.-]\d{1,2}[/.-]\d{1,4}|[A-Za-z]{3}.*\d{2}"
_HAS_A_CLOCK = r"\d:\d\d|\dT\d\d"


@dataclass(frozen=True)
class Points:
    file: Path
    table: pd.DataFrame
    """By line: `lon`, `lat`, `label` as written, and where given `start`, `end` and `split`."""
    column: str
    decimal: str

    def numbers(self) -> pd.Series:
        """The labels, with NaN for those that are not numbers."""
        return _numbers(self.table["label"], self.decimal)


def is_points_file(file: Path) -> bool:
    return file.suffix.lower() in (".csv", ".tsv")


def refuse_cell(file: Path, cells: pd.Series, wrong: pd.Series, what: str) -> None:
    """Stop at the first wrong cell, if there is one."""
    if wrong.any():
        line = wrong.idxmax()
        written = cells.fillna("")[line][:40]
        raise UserError(f"In {file.name}, line {line} has {cells.name} '{written}', which {what}")


def read_points(file: Path, column: str | None, *, dated: bool) -> Points:
    if file.stat().st_size > MAX_POINTS_BYTES:
        raise UserError(f"{file.name} is over the limit of {MAX_POINTS_BYTES >> 20} MiB. Thin it.")
    cells = read_cells(file, lambda name: any(_key(name) in names for names in _NAMES.values()))
    found = _find_columns([name for name in cells.columns if name], column, file)
    cells = cells[
        cells[found["lat"]].fillna("") != found["lat"]
    ]  # tables joined with their headers
    if cells.empty:
        raise UserError(f"{file.name} has a header, and no points.")
    # No position has thousands, so a comma in one shows how the table writes decimals.
    commas = (cells[found[axis]].str.contains(",").any() for axis in ("lat", "lon"))
    decimal = "," if any(commas) else "."
    table = pd.DataFrame({"label": cells[found["label"]]})
    for axis, low, high in (("lat", -90, 90), ("lon", -180, 360)):
        table[axis] = _numbers(written := cells[found[axis]], decimal)
        way_out = f"is not in decimal degrees from {low} to {high}. Mend or remove it."
        refuse_cell(file, written, ~table[axis].between(low, high), way_out)
    if "split" in found:
        table["split"] = (written := cells[found["split"]]).str.lower().map(_SPLIT_WORDS)
        refuse_cell(file, written, table["split"].isna(), "is not train, val or test. Mend it.")
    if dated:
        columns = [cells[found[role]] for role in ("date", "time") if role in found]
        table["start"], table["end"] = _periods(columns, file)
    return Points(file, table, found["label"], decimal)


def _key(name: str) -> str:
    """A column's name without case, punctuation or a remark in brackets."""
    return re.sub(r"[(\[].*[)\]]|[\W_]", "", name.lower())


def _find_columns(header: list[str], column: str | None, file: Path) -> dict[str, str]:
    choices = f"Its columns are {listing(header, most=20)}."
    matches = {role: [n for n in header if _key(n) in names] for role, names in _NAMES.items()}
    if not matches["lat"] or not matches["lon"]:
        raise UserError(f"{file.name} needs columns named lat and lon, in degrees. {choices}")
    if column:
        exact = [name for name in header if name.lower() == column.strip().lower()]
        matches["label"] = exact or [name for name in header if _key(name) == _key(column)]
    elif not matches["label"]:
        matches["label"] = [n for n in header if not any(n in names for names in matches.values())]
    if len(matches["label"]) != 1:
        raise UserError(f"Name the one column of {file.name} to learn with --variable. {choices}")
    for role, names in matches.items():
        if len(names) > 1:
            raise UserError(
                f"In {file.name}, {role} could be any of {listing(names)}. Rename all but one."
            )
    return {role: names[0] for role, names in matches.items() if names}


def _numbers(cells: pd.Series, decimal: str) -> pd.Series:
    text = cells.str.replace("−", "-").str.removesuffix("°")
    if decimal == ",":  # where a point could only part thousands, or be a slip
        text = text.str.replace(".", "?").str.replace(",", ".")
    return pd.to_numeric(text.astype(object), errors="coerce").astype(float)


def _periods(columns: list[pd.Series], file: Path) -> tuple[np.ndarray, np.ndarray]:
    """A date without a time stands for its whole day."""
    if not columns:
        raise UserError(
            f"{file.name} has no column named time or date. Add one, in UTC, or pass --static if "
            "the labels hold at any time."
        )
    written = columns[-1].fillna("")
    if len(columns) > 1:
        joined = (columns[0].fillna("") + " " + written).str.strip()
        written = written.where(written.str.contains(_HAS_A_DATE), joined).rename(written.name)
    times = parse_times(written, file.name)
    timed = written.str.contains(_HAS_A_CLOCK)
    unread = times.isna() | ~written.str.contains(_HAS_A_DATE)
    unread |= ~timed & (times != times.dt.floor("D"))
    refuse_cell(file, written, unread, "is not a date. Write it like 2019-05-12 18:30:00.")
    starts = times.to_numpy(TIME_DTYPE)
    return starts, starts + np.where(timed, 0, 86_399).astype("timedelta64[s]")
