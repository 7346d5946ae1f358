"""Headless Chromium that can reach no host."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def open_browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        yield browser
        browser.close()


def open_report(browser, file):
    """Returns the page once it is drawn, and a growing list of its requests, errors and dialogs."""
    page, events = browser.new_page(offline=True, viewport={"width": 1360, "height": 900}), []
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    for kind in ("pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.goto(file.as_uri())
    page.wait_for_selector("body[data-drawn]")
    return page, events
