import csv
import json
import re
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest

from allsky.api.report import report
from allsky.api.sweep import sweep
from allsky.api.train import train
from allsky.config import flatten
from allsky.inference.evaluation import Curve
from allsky.studies.catalogue import load_study
from allsky.studies.ledger import Ledger, write_csv
from reports import Page, browser_page, evaluation, tracked
from support import MICRO, MICRO_GFM
from sweeps import FRAMES

HOSTILE = '=<img src=x onerror="document.title=1"></script><a href="#">$\\bad{&'


@pytest.fixture
def made(tmp_path):
    """Gives the finding and the page."""

    def make(*names, **options):
        result = report(names, tmp_path / "report.html", **{"galleries": 0} | options)
        return result["finding"], Page(tmp_path / "report.html")

    return make


@pytest.fixture(scope="module")
def mixed():
    roc = Curve("task", "model", "roc", "false alarms", "hits", [0, 0.1, 1], [0, 0.9, 1])
    tracked("mixed-slow", 3.0, {"optimizer.rate": 1e-4}, scores=[evaluation(2.0)])
    tracked("mixed-fast", 1.0, {"optimizer.rate": 2e-2}, scores=[evaluation(1.0, curves=[roc])])
    tracked(HOSTILE, 2.0, {"preset": HOSTILE}, scores=[evaluation(3.0)])
    tracked("mixed-failed", 0.1, status="FAILED", reason="Out of memory.")
    tracked("mixed-running", 0.2, status="RUNNING")
    tracked("mixed-empty")
    return "mixed-*", HOSTILE


def test_the_table_shows_each_state_and_only_settings_that_differ(made, mixed):
    finding, page = made(*mixed, price=2)
    rows = {row["Run"]: row for row in page.rows(0)}
    assert list(rows)[:3] == ["mixed-fast", HOSTILE, "mixed-slow"]
    for state in ("failed", "running", "empty"):
        assert rows[f"mixed-{state}"]["State"] == state
    assert rows["mixed-failed"]["Note"] == "Out of memory."
    assert (rows["mixed-fast"]["optimizer.rate"], rows["mixed-fast"]["Cost"]) == ("0.02", "2.00")
    assert "train.batch_size" not in rows["mixed-fast"]
    assert finding.startswith("SYNTHETIC: mixed-fast is the best of 3 runs on the test split")
    assert "over mixed-slow (2.000) is outside the 95% intervals" in finding
    assert "It beats the best baseline, persistence (5.000)" in finding
    assert "SYNTHETIC" in page.text and not any("onerror" in a for _, a in page.tags)


def test_a_lead_within_the_intervals_is_not_claimed(made):
    for name, value in (("close-a", 0.50), ("close-b", 0.55)):
        tracked(name, 1.0, scores=[evaluation(value, metric="csi", baseline=0.9)])
    finding, _ = made("close-*")
    assert "close-b is the best" in finding and "may be chance" in finding
    assert "does not beat the best baseline" in finding


def test_unlike_runs_are_never_ranked_together(made):
    tracked("unlike-a", 1.0, scores=[evaluation(1.0)])
    tracked("unlike-b", 2.0, data="data-b", scores=[evaluation(2.0, protocol="another")])
    tracked("unlike-c", 3.0, {"train.val_samples": 7})
    finding, page = made("unlike-*")
    assert "best of" not in finding and "lowest" not in finding
    assert [[row[0] for row in table[1:]] for table in page.tables[1:]] == [
        ["unlike-a", "persistence"],
        ["unlike-b", "persistence"],
    ]
    assert "<button>Validation loss" not in page.text


@pytest.mark.parametrize(
    ("name", "rival", "verdict"),
    [
        ("clear", (2.0, 2.01), "is outside the 95% intervals"),
        ("noisy", (1.02, 1.5), "may be chance"),
        ("lone", (2.0,), "too few seeds"),
    ],
)
def test_seeds_give_losses_an_interval(made, name, rival, verdict):
    for rate, losses in ((1, (1.0, 1.01)), (2, rival)):
        for seed, loss in enumerate(losses):
            tracked(f"{name}-{rate}-{seed}", loss, {"optimizer.rate": rate, "train.seed": seed})
    finding, _ = made(f"{name}-?-?")
    assert f"{name}-1-0 has the lowest" in finding and verdict in finding


def test_runs_of_one_name_are_told_apart_and_none_need_have_finished(made):
    ids = [tracked("twin", status=status).id for status in ("RUNNING", "KILLED")]
    finding, page = made("twin")
    assert {row["Run"] for row in page.rows(0)} == {f"twin ({run_id[:6]})" for run_id in ids}
    assert finding.startswith("No run has finished")
    assert len(made(ids[0])[1].rows(0)) == 1


def test_exports_keep_names_as_text(cli, mixed, tmp_path):
    folder = tmp_path / "paper"
    arguments = ["--out", tmp_path / "r.html", "--export", folder, "--json"]
    status, out, _ = cli("report", HOSTILE, "mixed-fast", *arguments)
    assert status == 0 and json.loads(out)["exported"] == sorted(f.name for f in folder.iterdir())
    (runs,), (latex,) = folder.glob("*-runs-*.csv"), folder.glob("*-runs-*.tex")
    with runs.open() as lines:
        assert [(row["Run"], row["synthetic"]) for row in csv.DictReader(lines)] == [
            ("mixed-fast", "True"),
            (f"'{HOSTILE}", "True"),
        ]
    assert r"\$\textbackslash{}bad\{\&" in latex.read_text()
    assert (folder / "every-score.csv").read_text().count("persistence") == 2
    assert all("Protocol: made up" in file.read_text() for file in folder.glob("*-task-scores.*"))
    (roc,) = folder.glob("*task-curves.svg")
    assert "SYNTHETIC" in roc.read_text() and "false alarms" in roc.read_text()
    assert roc.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


def test_mistakes_are_named_and_nothing_is_written_over(cli, mixed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.html").write_text("my own page")
    for arguments, cause in (
        (["mixed-fats"], "Did you mean 'mixed-fast'"),
        (["--out", "mine.html"], "is not a report"),
        (["--out", "report.pdf"], "ends in .html"),
        (["--export", "."], "already exists"),
        (["--export", "paper", "--format", "svgs"], "Did you mean 'svg'"),
        (["--format", "csv"], "--export"),
        (["--price", "nan"], "--price"),
    ):
        status, _, err = cli("report", *arguments)
        assert status == 2 and cause in err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["my own page"]
    assert [cli("report", "mixed-empty")[0] for _ in range(2)] == [0, 0]


def test_a_trained_model_shows_its_scores_and_its_chips(cli, made, chip_store, tmp_path):
    changes = {"data.store": str(chip_store), "cluster.workers": 0, "train.steps": 2}
    uri = train("svtoa-tiny", MICRO | changes | {"run.name": "reported-chips"}).model
    assert cli("evaluate", uri, chip_store, "--max-samples", 2)[0] == 0
    finding, page = made("reported-chips", galleries=1)
    assert "interpolation" in finding and "abi c14" in page.text
    pictured = {attributes.get("alt") for _, attributes in page.tags}
    assert {"masked: abi_c14", "reconstructed: abi_c14", "true: abi_c14"} <= pictured


@pytest.fixture(scope="module")
def forecaster(event_store):
    tasks = {"objective.tasks": "vil-forecast,ir-to-vil", "objective.unseen_tasks": []}
    changes = {"data.store": str(event_store), "cluster.workers": 0, "run.name": "reported-frames"}
    return train("weathergfm-tiny", MICRO_GFM["weathergfm-tiny"] | tasks | changes)


def test_a_study_shows_its_own_findings_and_cells(made, forecaster, event_store):
    changes = {"study.model": forecaster.model, "study.samples": 4, "run.name": "reported-prompts"}
    summary = sweep("prompt-strategy", FRAMES | changes | {"data.store": str(event_store)})
    finding, page = made("reported-prompts")
    assert summary["findings"][0] in finding
    assert len(page.rows(0)) == 3
    assert page.tables[-1][0] == ["Task", "random", "bank", "searched"]


def test_a_scaling_study_names_the_size_to_train_next(made, tmp_path):
    """With equal terms, the best size is the square root of the FLOPs over 6."""
    cells = pd.DataFrame(
        {"size": size, "parameters": size, "budget": seen, "samples": seen, "seed": seed}
        for size, seen, seed in product(*[(1e4, 1e5, 1e6, 1e7)] * 2, (0, 1))
    ).eval("flops = 6 * parameters * samples")
    luck = np.random.default_rng(0).normal(1, 1e-4, len(cells))
    losses = luck * cells.eval("1 + 30 / parameters**0.3 + 30 / samples**0.3")
    ledger = Ledger(tmp_path, "made-up-law", flatten(load_study("svtoa-scaling")), {})
    assert "is still running" in made("made-up-law")[1].text

    write_csv(cells.assign(loss=losses, status="finished", distinct=1), tmp_path / "cells.csv")
    ledger.parent.log_file(tmp_path / "cells.csv")
    ledger.parent.end("FINISHED")
    finding, page = made("made-up-law")
    size = re.search(r"Next, train about ([\d.]+)M parameters", finding)
    assert float(size[1]) == pytest.approx(20, rel=0.03) and "best for the compute" in page.text
    assert "the law misses their loss by 0.0%. See its cautions" in finding


def test_a_search_that_has_begun_again_with_other_options_keeps_its_last_words(made, tmp_path):
    ledger = Ledger(tmp_path, "widened", flatten(load_study("search")), {})
    cells = pd.DataFrame({"optimizer.rate": [0.1], "loss": [1.0], "status": ["finished"]})
    write_csv(cells, tmp_path / "cells.csv")
    ledger.parent.log_file(tmp_path / "cells.csv")
    ledger.parent.set_tags({"mlflow.note.content": "The lowest loss is 1."})
    finding, page = made("widened")
    assert "The lowest loss is 1." in finding and "is still running" in page.text


def test_scores_that_cannot_be_read_are_not_left_out_in_silence(made):
    tracked("lost-worse", 2.0, scores=[evaluation(2.0)])
    run = tracked("lost-better", 1.0, scores=[evaluation(1.0)])
    shutil.rmtree(run.client.get_run(run.id).info.artifact_uri)
    assert "Scores of lost-better are left out" in made("lost-*")[0]


@pytest.mark.processes
def test_the_page_works_offline_in_a_browser(made, mixed, forecaster, tmp_path):
    made(*mixed, forecaster.name, galleries=4)
    with browser_page() as (page, errors, refused):
        page.context.set_offline(True)
        page.goto((tmp_path / "report.html").as_uri())

        table = page.locator("#runs table").first
        for first in ("mixed-slow", "mixed-fast"):
            table.get_by_role("button", name="optimizer.rate").click()
            assert table.locator("td").first.inner_text() == first
        with page.expect_download() as download:
            page.get_by_role("button", name="CSV").first.click()
        assert "mixed-fast,finished,1.0" in download.value.path().read_text()

        plot = page.locator("#training .plot").first
        plot.scroll_into_view_if_needed()
        panel = plot.locator(".panel").first
        panel.locator(".trace").first.wait_for(state="attached")
        for lines in (4, 5):
            plot.get_by_role("button", name=HOSTILE).click()
            assert panel.locator(".trace").count() == lines
        for measure, last in (("samples", 40), ("flops", 5e9), ("seconds", 3600)):
            plot.get_by_role("combobox").select_option(measure)
            assert panel.evaluate("panel => panel.data[0].x.at(-1)") == last

        loop = page.locator(".loop")
        assert loop.locator("output").inner_text() == "+90 min, forecast"
        loop.get_by_role("slider").fill("3")
        assert loop.locator("output").inner_text() == "+0 min, given"

        page.set_viewport_size({"width": 375, "height": 700})
        page.reload()
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert page.title().endswith("allsky report")
    assert (errors, refused) == ([], [])
