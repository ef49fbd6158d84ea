import json
import socket
import subprocess
import sys

import psutil
import pytest

from allsky.api.train import train
from allsky.tracking.server import database_uri
from reports import browser_page, evaluation, tracked
from servers import mlflow_server
from support import MICRO, REPOSITORY


def test_a_port_that_is_taken_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = cli("ui", "--port", taken.getsockname()[1], "--no-browser")
    assert status == 2 and "--port 0" in err


def test_a_database_named_from_the_working_folder_is_the_one_served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    here, elsewhere = f"sqlite:///{tmp_path.resolve()}/runs.db", "postgresql://db/runs"
    for given, served in (("sqlite:///runs.db", here), (here, here), (elsewhere, elsewhere)):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", given)
        assert database_uri() == served


@pytest.mark.slow
def test_a_users_own_server_is_reported_on_and_pointed_to(cli, tmp_path, monkeypatch):
    with mlflow_server(tmp_path) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        tracked("remote", 1.0, scores=[evaluation(2.0)])
        status, out, _ = cli("report", "--out", tmp_path / "report.html")
        assert status == 0 and "Its RMSE is 2.000" in out
        assert f"{address}/#/experiments/" in cli("ui", "--no-browser")[1]


@pytest.fixture
def ui_url(tmp_path, monkeypatch):
    """Of a server on an empty home, which must end with the command that started it."""
    monkeypatch.setenv("ALLSKY_HOME", str(tmp_path))
    script = REPOSITORY / "dashboards" / "mlflow_ui.py"
    command = [sys.executable, script, "--port=0", "--no-browser", "--json"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as ui:
        try:
            url, family = json.loads(ui.stdout.readline())["url"], ui.children(recursive=True)
            sockets = [each for process in family for each in process.net_connections()]
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            yield url
        finally:
            ui.terminate()
        assert ui.wait(60) == 0 and not any(process.is_running() for process in family)


@pytest.mark.slow
def test_the_ui_compares_two_runs_and_leads_from_one_to_its_model(ui_url, cli, chip_store):
    names = {"gentle": 1e-3, "bold": 4e-3}
    for name, rate in names.items():
        changes = {"run.name": name, "optimizer.rate": rate, "data.store": str(chip_store)}
        trained = train("svtoa-tiny", MICRO | changes | {"cluster.workers": 0, "train.steps": 2})
    assert cli("evaluate", trained.model, chip_store, "--max-samples", 2)[0] == 0

    with browser_page(width=1900) as (page, _, refused):
        page.goto(ui_url)
        page.get_by_role("columnheader", name="val_loss").first.wait_for()
        for name in names:
            row = page.locator(".ag-row", has=page.get_by_role("link", name=name, exact=True))
            row.first.get_by_role("checkbox").first.check()
        page.get_by_role("button", name="Compare").click()
        page.locator(".parcoords .axis-title", has_text="optimizer.rate").first.wait_for()
        page.locator(".parcoords .axis-title", has_text="val_loss").first.wait_for()

        page.get_by_role("link", name=trained.run_id).first.click()
        page.locator('a[href*="/models/bold/versions/1"]').first.click()
        page.get_by_text("Baselines: interpolation").first.wait_for()
        page.get_by_text("@ best").first.wait_for()
        assert "bold was trained from scratch" in page.inner_text("body")
        assert page.locator(f'a[href*="/runs/{trained.run_id}"]').count()
    assert not refused
