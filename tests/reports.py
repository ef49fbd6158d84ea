"""Made-up runs in a real MLflow database, and a browser to look at them. All are synthetic."""

import shutil
from contextlib import contextmanager
from html.parser import HTMLParser
from urllib.parse import urlsplit

import pytest

from allsky.inference.evaluation import Evaluation
from allsky.metrics.intervals import Score
from allsky.tracking.curves import save_curves
from allsky.tracking.evaluations import save_evaluation
from allsky.tracking.runs import TrackedRun, create_run

SETTINGS = {"preset": "made-up", "train.batch_size": 8, "train.seed": 0, "optimizer.rate": 0.001}
_NO_BACKGROUND_NETWORKING = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def tracked(name, loss=None, settings=None, *, data="data-a", status="FINISHED", scores=(), **tags):
    """A run of five steps that ends at `loss`, or one that logs nothing."""
    tags |= {"data_fingerprint": data, "synthetic": "true"}
    run = TrackedRun(create_run(name, SETTINGS | (settings or {}), tags))
    history = [
        (
            step,
            dict.fromkeys(("loss", "val_loss"), loss * 5 / step)
            | {"samples": 8 * step, "flops": 1e9 * step, "train_seconds": 720 * step},
        )
        for step in (range(1, 6) if loss else ())
    ]
    for step, metrics in history:
        run.log_metrics(step, metrics)
    for found in scores:
        save_evaluation(run.client, run.id, found)
    if status == "RUNNING":
        run.flush()
    else:
        save_curves(run, history)
        run.end(status)
    return run


def evaluation(value, margin=0.1, *, metric="rmse", baseline=5.0, **changes):
    scores = [
        Score("task", method, metric, found, found - margin, found + margin)
        for method, found in (("model", value), ("persistence", baseline))
    ]
    fields = {"split": "test", "samples": 100, "left_out": 0, "protocol": "made up"}
    fields |= {"data_fingerprint": "data-a", "synthetic": True, "notes": [], "scores": scores}
    return Evaluation(model="made-up", **fields | changes)


class Page(HTMLParser):
    """The tags of a report, and its tables as rows of text."""

    def __init__(self, file):
        super().__init__()
        self.tags, self.tables, self._in_cell = [], [], False
        self.text = file.read_text()
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self._in_cell:
            self.tables[-1][-1][-1] += data

    def rows(self, number):
        head, *rows = self.tables[number]
        return [dict(zip(head, row, strict=True)) for row in rows]


@contextmanager
def browser_page(width=1280, height=800):
    """Yields a page that reaches only files and loopback, its errors, and what it was refused."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    errors, refused = [], []

    def screen(route):
        address = urlsplit(route.request.url)
        if address.scheme == "file" or address.hostname == "127.0.0.1":
            route.continue_()
        else:
            refused.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=_NO_BACKGROUND_NETWORKING
        )
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(60_000)
        page.route("**/*", screen)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page, errors, refused
        browser.close()
