"""What a report is made of, whether it becomes a page or a folder of files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from allsky.pictures import Picture
from allsky.report.plots import Plot
from allsky.report.words import number


class Name(str):
    """A part of a sentence that the eye should find."""


Sentence = list[str]


@dataclass(frozen=True)
class Column:
    title: str
    form: Callable[[float], str] = number
    sortable: bool = True


@dataclass(frozen=True)
class Cell:
    value: float | str | None = None
    low: float | None = None
    high: float | None = None
    style: str = ""
    """`best`, `baseline`, or a run's state."""

    def text(self, column: Column) -> str:
        if self.value is None or isinstance(self.value, str):
            return self.value or ""
        return column.form(self.value)

    def interval(self, column: Column) -> str:
        if self.low is None or self.high is None:
            return ""
        return f"[{column.form(self.low)}, {column.form(self.high)}]"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[list[Cell]]
    caption: str = ""
    synthetic: bool = False
    trial: str = ""
    """The data and protocol of its scores, which the page gives above it and a file must carry."""

    def is_numeric(self, place: int) -> bool:
        return not any(isinstance(row[place].value, str) for row in self.rows)

    def without_empty_columns(self) -> "Table":
        kept = [n for n in range(len(self.columns)) if any(r[n] != Cell() for r in self.rows)]
        rows = [[row[n] for n in kept] for row in self.rows]
        return replace(self, columns=[self.columns[n] for n in kept], rows=rows)


@dataclass(frozen=True)
class Gallery:
    title: str
    picture: Picture
    caption: str = ""
    synthetic: bool = False
    times: Sequence[str] = ()
    """If given, the strips are the frames of a loop, and these name them."""

    @property
    def has_gaps(self) -> bool:
        images = (image for strip in self.picture.strips for image in strip.images.values())
        return any(np.isnan(image).any() for image in images)

    def as_one_picture(self) -> Picture:
        """For paper, a loop is laid out with time from left to right."""
        if not self.times:
            return self.picture
        frames = list(zip(self.times, self.picture.strips, strict=True))
        first = self.picture.strips[0]
        rows = [
            replace(first, images={f"{row}\n{time}": strip.images[row] for time, strip in frames})
            for row in first.images
        ]
        return replace(self.picture, strips=rows)


@dataclass(frozen=True)
class Snapshot:
    """A picture that is already drawn."""

    title: str
    png: bytes


@dataclass(frozen=True)
class Notes:
    sentences: Sequence[str]
    caution: bool = False


@dataclass(frozen=True)
class Part:
    title: str
    blocks: list["Block"]
    folded: bool = False
    """Whether the page shows only its title until it is opened."""


Block = Table | Plot | Gallery | Snapshot | Notes | Part


@dataclass(frozen=True)
class Document:
    title: str
    summary: str
    """What it covers."""
    finding: list[Sentence]
    other_findings: list[Sentence]
    synthetic: bool
    sections: list[Part]
    every_score: Callable[[], Table]
    """Too long for the page, and made only for export."""
