"""Take a picture of a report's finding and first results, for a README or a slide.

    python dashboards/report_picture.py report.html report.png

It needs playwright, which the `dev` extra installs, and `chromium` on PATH.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTH_PX = 1100
KEPT = ("#scores .table", "#scores .plot", "#galleries .gallery")
"""The first of each stays under the finding."""

_OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
_KEEP_ONLY = """selectors => {
    const kept = selectors.map((selector) => document.querySelector(selector)).filter(Boolean);
    document.querySelector("main").replaceChildren(...kept);
    document.querySelector("footer").remove();
    dispatchEvent(new Event("beforeprint"));
}"""

if __name__ == "__main__":
    report, picture = sys.argv[1:]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=_OFFLINE
        )
        page = browser.new_page(viewport={"width": WIDTH_PX, "height": 600})
        page.goto(Path(report).resolve().as_uri())
        page.evaluate(_KEEP_ONLY, KEPT)
        page.screenshot(path=picture, full_page=True)
