"""A study's cells: what each is, where it is kept, and how it ended."""

import hashlib
import json
import math
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from allsky.config import Settings, parse_versioned
from allsky.files import write_text
from allsky.recipes.recipe import Recipe
from allsky.recipes.state import RunFolder, learning_keys
from allsky.train.journal import read_journal

CELLS_FILE = "cells.csv"


class Scoring(Settings):
    """What is measured of a cell's model, beside its validation loss."""

    probe: bool = False
    tasks: bool = False
    """Score each task of a model of frames, or the labels of a model of labels."""
    prompt: Literal["bank", "random", "searched"] = "bank"
    spread: bool = False
    """Also score it under each saved random prompt."""
    split: Literal["val", "test"] = "val"
    samples: int = 256


@dataclass(frozen=True)
class Cell:
    labels: dict[str, Any]
    """Its place on each of the study's axes."""
    recipe: Recipe
    scoring: Scoring = field(default_factory=Scoring)
    model: Path | None = None
    """If given, the cell scores this model and trains nothing."""
    baseline: bool = False
    parent: Path | None = None
    """The model that it starts from, where a study's cells do not share one."""

    @property
    def title(self) -> str:
        shown = (
            f"{axis}={f'{v:g}' if isinstance(v, float) else v}" for axis, v in self.labels.items()
        )
        return " ".join(shown)


class Outcome(Settings):
    format_version: int = 1
    status: Literal["finished", "diverged", "pruned", "failed"]
    reason: str = ""
    values: dict[str, int | float] = {}
    """The loss, sizes and costs."""
    scores: dict[str, dict[str, float]] = {}
    """By the digest of their `Scoring`, so that asking for other scores trains nothing again."""


def model_digest(folder: Path) -> str:
    """By its card, and by the sizes of its files and the start of each."""

    def start(file: Path) -> str:
        with file.open("rb") as content:
            return hashlib.sha256(content.read(16 << 20)).hexdigest()

    return digest(
        [
            (start(file), file.stat().st_size)
            for file in sorted(folder.glob("[!.]*"))
            if file.is_file()
        ]
    )


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Slot:
    """A cell in a study's folder. Cells that would learn the same from the same data share one."""

    cell: Cell
    study_folder: Path
    data_fingerprint: str
    model_digest: str = ""
    """Of the model that cells start from or score, which may change under its path or URI."""

    @cached_property
    def trunk(self) -> Path:
        """The folder of all cells that differ only in where they cool down."""
        recipe, keys = self.cell.recipe, learning_keys(self.cell.recipe)
        if recipe.optimizer.schedule == "constant" and recipe.optimizer.warmup_steps is not None:
            keys = {
                key: value
                for key, value in keys.items()
                if key not in ("train.steps", "train.epochs")
            }
        keys.pop("train.init_from", None)
        origin = model_digest(self.cell.parent) if self.cell.parent else self.model_digest
        identity = [{} if self.cell.model else keys, self.data_fingerprint, origin]
        return self.study_folder / "cells" / digest(*identity)

    @property
    def folder(self) -> RunFolder:
        if self.cell.model:
            return RunFolder(self.trunk / f"{self.cell.scoring.prompt}-prompt")
        train = self.cell.recipe.train
        return RunFolder(
            self.trunk / (f"{train.steps}-steps" if train.steps else f"{train.epochs}-epochs")
        )

    @property
    def model(self) -> Path:
        return self.cell.model or self.folder.model

    @property
    def scoring_key(self) -> str:
        return digest(self.cell.scoring.model_dump())

    def outcome(self) -> Outcome | None:
        file = self.folder.path / "outcome.json"
        return parse_versioned(Outcome, file.read_bytes(), file) if file.exists() else None

    def end(self, outcome: Outcome) -> None:
        write_text(self.folder.path / "outcome.json", outcome.model_dump_json(indent=2))

    def fail(self, error: BaseException) -> None:
        """A model that was trained stays finished, and lacks only its scores."""
        write_text(self.folder.path / "error.txt", "".join(traceback.format_exception(error)))
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]
        if (earlier := self.outcome()) and earlier.status == "finished":
            self.end(earlier.model_copy(update={"reason": f"It could not be scored: {reason}"}))
        else:
            self.end(Outcome(status="failed", reason=reason))

    @property
    def failed(self) -> bool:
        outcome = self.outcome()
        return bool(outcome and outcome.reason and outcome.status in ("failed", "finished"))

    def forget_failure(self) -> None:
        if (outcome := self.outcome()) and outcome.status == "failed":
            (self.folder.path / "outcome.json").unlink()
        elif outcome and self.failed:
            self.end(outcome.model_copy(update={"reason": ""}))

    @property
    def done(self) -> bool:
        """A failure may have been the machine's, so that cell is tried again."""
        outcome = self.outcome()
        if outcome and outcome.status == "finished":
            return self.scoring_key in outcome.scores
        return bool(outcome and outcome.status == "diverged")

    def history(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Its metrics by step, beginning with those of the cells that it branched from."""
        merged: dict[int, dict[str, float]] = {}
        if not self.folder.journal.exists():
            return iter(())
        own_start = _cooldown_start(self.folder.journal)
        for journal in sorted(
            self.trunk.glob(f"*/{self.folder.journal.name}"), key=self.folder.journal.__eq__
        ):
            last = (
                math.inf
                if journal == self.folder.journal
                else min(own_start, _cooldown_start(journal))
            )
            for step, metrics in read_journal(journal):
                if step <= last:
                    merged.setdefault(step, {}).update(metrics)
        own_last = max((step for step, _ in read_journal(self.folder.journal)), default=-1)
        return (entry for entry in sorted(merged.items()) if entry[0] <= own_last)

    def mark_cooldown(self, step: int) -> None:
        write_text(self.folder.path / "cooldown-start", str(step))


def _cooldown_start(journal: Path) -> int:
    return int(journal.with_name("cooldown-start").read_text())


def by_trunk(slots: Iterable[Slot]) -> list[list[Slot]]:
    """Each trunk's slots, shortest first."""
    trunks: dict[Path, list[Slot]] = {}
    for slot in sorted(slots, key=lambda slot: slot.cell.recipe.train.steps or 0):
        trunks.setdefault(slot.trunk, []).append(slot)
    return list(trunks.values())
