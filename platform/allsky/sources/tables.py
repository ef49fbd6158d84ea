"""CSV tables as people and spreadsheets write them. Every cell is read as text."""

import csv
import io
import warnings
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from allsky.errors import UserError

_HEADER_WITHIN_LINES = 50
_SLASHED_DATE = r"\d{1,2}[/.-]\d{1,2}[/.-]\d{2,4}\b"


def read_cells(file: Path, is_known: Callable[[str], bool]) -> pd.DataFrame:
    """The cells below the line that has the most known column names, indexed by line."""
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text or not text.strip():
        raise UserError(f"{file.name} is empty, or is not text in UTF-8. Save it as CSV UTF-8.")
    lines = text.split("\n", _HEADER_WITHIN_LINES)

    def likeness(place: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[place[0]][:100_000]], delimiter=place[1]), [])
        return sum(map(is_known, set(cells))), len(cells)

    places = [(n, sep) for n in range(len(lines[:_HEADER_WITHIN_LINES])) for sep in ",;\t|"]
    first, separator = max(places, key=likeness)
    try:
        table = pd.read_csv(
            io.StringIO("\n" * first + "\n".join(lines[first:])),
            sep=separator,
            skiprows=first,
            header=None,
            dtype="string",
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except ValueError as error:
        raise UserError(
            f"{file.name} is not a regular table. ({str(error).strip()}) "
            f"A value with '{separator}' in it needs quotes."
        ) from None
    table = table.apply(lambda column: column.str.strip()).replace("", pd.NA)
    table.index = pd.Index(table.index + first + 1, name="line")
    table.columns = pd.Index(table.iloc[0].fillna("").tolist())
    return table.iloc[1:].dropna(how="all")


def parse_times(written: pd.Series, origin: str) -> pd.Series:
    """In UTC, and NaT where unreadable. Whether days or months come first must be evident."""
    readings = []
    for day_first in (False, True) if written.str.match(_SLASHED_DATE).any() else (False,):
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(
                written, format="mixed", dayfirst=day_first, errors="coerce", utc=True
            )
        readings.append(times.dt.tz_localize(None))
    # pandas would also swap the day and month of a date whose year comes first.
    readings[-1] = readings[-1].where(written.str.match(_SLASHED_DATE), readings[0])
    if readings[0].equals(readings[-1]):
        return readings[0]

    # A number above 12 can only be a day, and shows which comes first.
    fields = written.str.extract(r"^(\d{1,2})\D(\d{1,2})\D").astype(float)
    day_first, month_first = (fields > 12).any()
    if day_first == month_first:
        example = written[readings[0].notna() & (readings[0] != readings[1])].iloc[0]
        raise UserError(
            f"In {origin}, {written.name} '{example}' could have its day or its month first. "
            "Write the dates like 2019-05-12 18:30:00."
        )
    return readings[int(day_first)]
