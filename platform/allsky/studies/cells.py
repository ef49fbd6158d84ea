"""A study's cells: what each is, where it is kept, and how it ended."""

import hashlib
import json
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
    """Score each task of a model of frames."""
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


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Slot:
    """A cell in a study's folder. Cells that would learn the same from the same data share one."""

    cell: Cell
    study_folder: Path
    data_fingerprint: str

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
        # An option that a later release adds is unset here, and must not orphan a study's cells.
        keys = {key: value for key, value in keys.items() if value is not None}
        return self.study_folder / "cells" / digest(self.cell.model or keys, self.data_fingerprint)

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

    def forget_failure(self) -> None:
        if (outcome := self.outcome()) and outcome.status == "failed":
            (self.folder.path / "outcome.json").unlink()

    @property
    def done(self) -> bool:
        """A failure may have been the machine's, so that cell is tried again."""
        outcome = self.outcome()
        if outcome and outcome.status == "finished":
            return self.scoring_key in outcome.scores
        return bool(outcome and outcome.status == "diverged")

    def history(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Its metrics by step, beginning with those of the cells that it branched from."""
        own = list(read_journal(self.folder.journal))
        first_step, shared = min((step for step, _ in own), default=0), []
        for journal in self.trunk.glob(f"*/{self.folder.journal.name}") if first_step else ():
            marker = journal.with_name("cooldown-start")
            last_shared = min(first_step - 1, int(marker.read_text()))
            shared += [entry for entry in read_journal(journal) if entry[0] <= last_shared]
        return iter(sorted(shared, key=lambda entry: entry[0]) + own)

    def mark_cooldown(self, step: int) -> None:
        write_text(self.folder.path / "cooldown-start", str(step))


def by_trunk(slots: Iterable[Slot]) -> list[list[Slot]]:
    """Each trunk's slots, shortest first."""
    trunks: dict[Path, list[Slot]] = {}
    for slot in sorted(slots, key=lambda slot: slot.cell.recipe.train.steps or 0):
        trunks.setdefault(slot.trunk, []).append(slot)
    return list(trunks.values())
