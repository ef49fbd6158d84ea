"""A report's tables and figures, as files for a paper."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from allsky.files import staged
from allsky.report.document import Block, Document, Gallery, Part, Table
from allsky.report.figures import draw
from allsky.report.plots import Plot, draw_plot
from allsky.report.tables import as_csv, as_latex

TABLE_FORMATS = {"csv": as_csv, "tex": as_latex}
FIGURE_FORMATS = ("svg", "pdf")


def file_stem(*titles: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", " ".join(titles).lower()))[:80].rstrip("-")


def export(document: Document, folder: Path, formats: Collection[str]) -> list[str]:
    """Write a new folder, with files numbered in reading order, and return their names."""
    found = [
        (file_stem(section.title, block.title), block)
        for section in document.sections
        for block in _exportable(section.blocks)
    ]
    with staged(folder) as draft:
        draft.mkdir()
        for number, (stem, block) in enumerate(found, start=1):
            for suffix in formats:
                _write(block, draft / f"{number:02d}-{stem}.{suffix}", suffix)
        if "csv" in formats and (scores := document.every_score()).rows:
            _write(scores, draft / "every-score.csv", "csv")
    return sorted(file.name for file in folder.iterdir())


def _exportable(blocks: Sequence[Block]) -> list[Table | Plot | Gallery]:
    found: list[Table | Plot | Gallery] = []
    for block in blocks:
        if isinstance(block, Part):
            found += [
                replace(inner, title=f"{block.title}: {inner.title}")
                if isinstance(inner, Gallery)
                else inner
                for inner in _exportable(block.blocks)
            ]
        elif isinstance(block, Table | Plot | Gallery):
            found.append(block)
    return found


def _write(block: Table | Plot | Gallery, file: Path, suffix: str) -> None:
    if isinstance(block, Table) and suffix in TABLE_FORMATS:
        file.write_text(TABLE_FORMATS[suffix](block), encoding="utf-8")
    elif isinstance(block, Plot) and suffix in FIGURE_FORMATS:
        draw_plot(block, file)
    elif isinstance(block, Gallery) and suffix in FIGURE_FORMATS:
        draw(block.as_one_picture(), file, block.title, synthetic=block.synthetic)
