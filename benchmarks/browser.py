"""Headless Chromium that can reach no host."""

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
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        yield browser
        browser.close()


def open_report(browser: Browser, file: Path) -> tuple[Page, list[object]]:
    """Returns the page once it is drawn, and a growing list of its requests, errors and dialogs."""
    page = browser.new_page(offline=True, viewport={"width": 1360, "height": 900})
    events: list[object] = []
    page.on(
        "request",
        lambda request: None if request.url == file.as_uri() else events.append(request.url),
    )
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: events.append(dialog))
    page.goto(file.as_uri())
    page.wait_for_selector("body[data-drawn]")
    return page, events
