"""Headless Chromium that can reach no host but this machine."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def open_browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM,
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        yield browser
        browser.close()


def open_report(browser: Browser, report: Path | str, view: str = "") -> tuple[Page, list[object]]:
    """Open a file or a served URL, and wait until its curves are drawn.

    Return the page, and a growing list of its errors, its dialogs and its requests to elsewhere.
    """
    url = report if isinstance(report, str) else report.as_uri()
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    events: list[object] = []
    own = (url, "blob:")
    page.on("request", lambda sent: None if sent.url.startswith(own) else events.append(sent.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: events.append(dialog))
    page.goto(f"{url}#{view}" if view else url)
    page.wait_for_selector("body[data-drawn]")
    return page, events
