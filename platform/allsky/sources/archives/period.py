"""The stretch of time that `--start` and `--end` name."""

import re
from datetime import date, datetime
from typing import NamedTuple, Self

import pandas as pd

from allsky.errors import UserError

When = str | date

_DAY_OF_YEAR = re.compile(r"\d{4}-?\d{3}")
# pandas would guess at a missing year and at 01/02/2020, and takes UTC+2 for two hours behind.
_GUESSWORK = re.compile(r"^(?!.*\d{4})|^\d\d?[-/. ]\d\d?[-/. ]|(UTC|GMT) *[+-]", re.IGNORECASE)


class Period(NamedTuple):
    """In UTC, up to but without `stop`."""

    start: datetime
    stop: datetime

    @classmethod
    def parse(cls, start: When | None, end: When | None) -> Self:
        """Each bound stands for the whole year, month, day, hour or minute that it names.

        With no end, the period is what `start` names. With no start, it has no beginning.
        """
        first, stop = (datetime.min, datetime.max) if start is None else _span(start, "--start")
        if end is not None:
            stop = _span(end, "--end")[1]
        if stop <= first:
            raise UserError(f"--end {end} is before --start {start}. Swap them.")
        return cls(first, stop)

    def __str__(self) -> str:
        return f"from {self.start} until {self.stop} UTC"


def _span(when: When, option: str) -> tuple[datetime, datetime]:
    text = str(when).strip()
    try:
        if _DAY_OF_YEAR.fullmatch(text):
            day = datetime.strptime(text.replace("-", ""), "%Y%j")
            text = f"{day:%Y-%m-%d}" if day.year == int(text[:4]) else ""
        if _GUESSWORK.search(text):
            raise ValueError(text)
        first, named = pd.Timestamp(text), pd.Period(text)
        first = first.tz_convert(None) if first.tzinfo else first
        length = (named + 1).start_time - named.start_time
        return first.to_pydatetime(), (first + length).to_pydatetime()
    except (ValueError, OverflowError):
        raise UserError(
            f"{option} '{when}' is no date, or could be read in two ways. Write it like "
            "2020-06-01, 2020-06-01T18:30 or 2020-153, in UTC."
        ) from None
