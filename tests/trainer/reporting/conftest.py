import pytest

from benchmarks.browser import CHROMIUM, open_browser


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed; `make test` installs it where it may")
    with open_browser() as browser:
        yield browser
