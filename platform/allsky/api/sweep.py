"""Running a study to its table, its plots and its findings."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from allsky.api.models import model_folder
from allsky.api.progress import Progress, log, silently
from allsky.api.train import resolve, train
from allsky.config import flatten, override
from allsky.errors import UserError
from allsky.files import absolute, home, location, require_absent, write_text
from allsky.locks import exclusive
from allsky.models.card import read_card
from allsky.recipes.assemble import plan_run
from allsky.recipes.presets import load_recipe
from allsky.recipes.recipe import DEMO, Recipe
from allsky.recipes.state import learning_keys
from allsky.store.record import read_finished_record
from allsky.studies.catalogue import STUDIES, load_study
from allsky.studies.cells import CELLS_FILE, Cell, Slot, digest, model_digest
from allsky.studies.design import Design, Findings, Study
from allsky.studies.ledger import Ledger, table, write_csv
from allsky.studies.prompts import PromptStrategy
from allsky.studies.running import SearchRun, run_cells
from allsky.studies.search import Search
from allsky.studies.transfer import Transfer
from allsky.tracking.registry import register, registered_tags
from allsky.tracking.runs import code_version

_SETTINGS_FILE = "study.json"
_NEXT_BUDGET_FACTOR = 4


def sweep(
    study: str | Study, changes: Mapping[str, Any] | None = None, *, progress: Progress = silently
) -> dict[str, Any]:
    """Train the cells that the study's folder lacks, and report on all of them.

    `changes` are by dotted key: `study.*` for the design, `recipe` for the preset that cells train,
    and that recipe's own keys.
    """
    chosen = (
        override(study, changes or {})
        if isinstance(study, Study)
        else load_study(str(study), changes)
    )
    on_demo_data = str(chosen.data.store).startswith(DEMO)
    if on_demo_data and chosen.run.name in STUDIES:  # kept apart from the same study of real data
        chosen = override(chosen, {"run.name": f"{chosen.run.name}-demo"})
    storage = absolute(chosen.run.storage or home() / "studies")
    recipe = resolve(override(chosen.recipe, {"run.storage": str(storage)}))
    name, design = str(recipe.run.name), _with_model(chosen, recipe, on_demo_data, progress)
    folder = storage / name
    parent = model_folder(recipe.train.init_from) if recipe.train.init_from else None
    records = [read_finished_record(location(store)) for store in recipe.data.stores]
    fingerprint = "+".join(record.fingerprint for record in records)
    cells = design.cells(recipe)
    synthetic = _check(cells or [Cell({}, recipe)], parent) or any(r.synthetic for r in records)
    origin = next((cell.model for cell in cells if cell.model), parent)
    slot_of = partial(
        Slot,
        study_folder=folder,
        data_fingerprint=fingerprint,
        model_digest=model_digest(origin) if origin else "",
    )
    _require_distinct(grid := [slot_of(cell) for cell in cells])
    if any(tags.get("study") != name for tags in registered_tags(name)):
        raise UserError(
            f"The model '{name}' is registered, and not by a study. Choose another run.name."
        )

    with exclusive(storage / f".{name}.lock", f"the study {folder}"):
        if not (folder / _SETTINGS_FILE).exists():
            require_absent(folder)
        write_text(folder / _SETTINGS_FILE, chosen.model_dump_json(indent=2))
        search = SearchRun(design, recipe, slot_of, parent) if isinstance(design, Search) else None
        slots = search.slots if search else grid
        kept = sum(slot.done for slot in slots)
        log.info("The study '%s' is kept in %s. %d cells are already finished.", name, folder, kept)
        tags = {
            "code_version": code_version(),
            "data_fingerprint": fingerprint,
            "synthetic": str(synthetic).lower(),
        }
        ledger = Ledger(folder, name, flatten(chosen), tags)
        total = design.trials if isinstance(design, Search) else len(slots)
        try:
            with ledger.following(
                slots, lambda: progress(sum(bool(s.outcome()) for s in slots), total)
            ):
                search.run() if search else run_cells(slots, recipe.cluster, design.slots, parent)
            summary = _report(design, slots, folder, synthetic)
            summary["model"] = _track(summary, slots, folder, ledger)
        except BaseException as error:
            ledger.parent.end("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        ledger.parent.end("FINISHED")
    return {
        "name": name,
        "run_id": ledger.parent.id,
        "folder": str(folder),
        "synthetic": synthetic,
        "kept": kept,
    } | summary


def _with_model(study: Study, recipe: Recipe, on_demo_data: bool, progress: Progress) -> Design:
    """A study of given models is given their folders."""

    def demo_model(of: Recipe) -> str:
        name = f"demo-{digest(learning_keys(of), of.data.store)}"
        here = {"run.name": name, "run.storage": None, "cluster.workers": 0}
        return train(of, here, progress=progress).folder

    if isinstance(design := study.study, Transfer):
        parents = design.parents
        if on_demo_data and not parents:
            brief = {"data.store": recipe.data.store, "train.steps": 100}
            parents = (demo_model(load_recipe("svtoa-tiny", brief)),)
        return design.model_copy(update={"parents": tuple(str(model_folder(p)) for p in parents)})
    if not isinstance(design, PromptStrategy):
        return design
    model = design.model
    if model is None:
        if not on_demo_data:
            raise UserError("This study scores one model, and trains none. Add study.model=MODEL.")
        model = demo_model(study.recipe)
    return design.model_copy(update={"model": str(model_folder(model))})


def _require_distinct(slots: Sequence[Slot]) -> None:
    seen: dict[Path, Slot] = {}
    for slot in slots:
        if (first := seen.setdefault(slot.folder.path, slot)) is not slot:
            raise UserError(
                f"The cells '{first.cell.title}' and '{slot.cell.title}' would be the same run. "
                "Leave one out; budgets are rounded up to whole steps."
            )


def _check(cells: Sequence[Cell], parent: Path | None) -> bool:
    """Refuse at once what all cells of a kind would fail on. Says whether a model is synthetic."""
    if parent and len({cell.recipe.model for cell in cells}) > 1:
        raise UserError(
            "train.init_from fixes the architecture, so sizes cannot vary. Give one size."
        )
    kinds = {
        (c.recipe.model.kind, c.recipe.objective.model_dump_json(), c.parent): c for c in cells
    }
    cards = [
        read_card(c.model) if c.model else plan_run(c.recipe, c.parent or parent).card
        for c in kinds.values()
    ]
    for cell, card in zip(kinds.values(), cards, strict=True):
        if cell.scoring.probe and not card.frames:
            from allsky.inference.probe import probe_target

            probe_target(card)
    return any(card.synthetic for card in cards)


def _report(design: Design, slots: Sequence[Slot], folder: Path, synthetic: bool) -> dict[str, Any]:
    from allsky.report.charts import draw_chart

    if not slots:
        raise UserError(
            "No proposal made a valid recipe. Give study.space values that go together."
        )
    rows = table(slots, synthetic)
    files = {CELLS_FILE: rows[~rows["baseline"]], "baselines.csv": rows[rows["baseline"]]}
    for stale in (*folder.glob("plots/*.png"), folder / "baselines.csv"):
        stale.unlink(missing_ok=True)
    for file, part in files.items():
        if len(part):
            write_csv(part.drop(columns="baseline"), folder / file)
    finished = rows[rows["status"] == "finished"]
    problems = [
        f"{slot.cell.title}: {row.reason}"
        if row.status == "finished"
        else f"{slot.cell.title} {row.status}, and is left out: {row.reason}"
        for slot, row in zip(slots, rows.itertuples(), strict=True)
        if row.reason and row.status != "pruned"
    ]
    if finished.empty:
        raise UserError(f"No cell finished; see {folder / CELLS_FILE}. {' '.join(problems[:3])}")
    found = design.findings(finished)
    for chart in found.charts:
        draw_chart(
            chart,
            folder / "plots" / f"{chart.name}.png",
            f"{folder.name}: {chart.name}",
            synthetic=synthetic,
        )
    law = _law(files[CELLS_FILE], folder, synthetic, found) if found.fit_law else None
    ranked = finished[~finished["baseline"]] if found.ranked else finished[:0]
    return {
        "axes": list(dict.fromkeys(axis for slot in slots for axis in slot.cell.labels)),
        "cells": json.loads(rows.to_json(orient="records", double_precision=15)),
        "findings": found.sentences + problems,
        "law": law,
        "csv": str(folder / CELLS_FILE),
        "plots": [str(plot) for plot in sorted(folder.glob("plots/*.png"))],
        "best": int(ranked["loss"].idxmin()) if len(ranked) else None,
    }


def _law(
    rows: pd.DataFrame, folder: Path, synthetic: bool, found: Findings
) -> dict[str, Any] | None:
    from allsky.report.law_figure import draw_law
    from allsky.studies.law import fit_law

    try:
        law = fit_law(rows)
    except UserError as error:
        found.sentences.append(f"No law was fitted. {error}")
        return None
    draw_law(law, rows, folder / "plots" / "law.png", folder.name, synthetic=synthetic)
    return law.summary([_NEXT_BUDGET_FACTOR * law.rows["flops"].max()]) | {"synthetic": synthetic}


def _track(
    summary: Mapping[str, Any], slots: Sequence[Slot], folder: Path, ledger: Ledger
) -> str | None:
    """Copy the results to MLflow, and register the best cell's model."""
    ledger.copy(slots)
    for file in folder.glob("*.csv"):
        ledger.parent.log_file(file)
    for plot in summary["plots"]:
        ledger.parent.log_file(Path(plot), "plots")
    ledger.parent.set_tags({"mlflow.note.content": "\n\n".join(summary["findings"])[:5000]})
    if summary["best"] is None:
        return None
    slot, name = slots[summary["best"]], folder.name
    card = read_card(slot.model)
    label = " It trained on SYNTHETIC data." if card.synthetic else ""
    description = f"The cell of {name} with the lowest validation loss: {slot.cell.title}.{label}"
    tags = {"val_loss": str(card.val_loss), "synthetic": str(card.synthetic).lower(), "study": name}
    tags["data_fingerprint"] = str(card.data_fingerprint)
    return register(ledger.child(slot), name, slot.model, description, tags)
