"""The manual, held against the product."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from config.compat.older_names import TRANSLATED_KEYS, current_name
from config.compat.verl_keys import why_it_cannot_matter
from config.key_patterns import is_under
from config.schema import SETTINGS
from scripts import config_reference
from tests.support.launches import ROOT
from trainer.cli import COMMANDS

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_reference_is_that_of_the_schema():
    assert (ROOT / "docs" / "configuration.md").read_text() == "\n".join(config_reference.page()), "run `make docs`"


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_files_and_keys_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    for file in re.findall(
        r"(?<![\w/=])(?:examples|trainer|workers|rollout|config|tests)/[\w/]+\.(?:py|sh|yaml)\b", text
    ):
        assert (ROOT / file).exists(), file
    modules = {f"trainer.{file.stem}" for file in ROOT.glob("trainer/*.py")}
    for spelt in re.findall(r"(?<![\w./])(?:trainer|algorithm|actor_rollout_ref)(?:\.[a-z_]+)+", text):
        key = current_name(spelt)
        is_known = any(is_under(name, key) or is_under(key, name) for name in (*SETTINGS, *TRANSLATED_KEYS))
        assert (
            is_known or spelt in {*modules, "trainer.py"} or why_it_cannot_matter(key) or page.stem == "configuration"
        ), spelt


def test_every_page_and_command_is_listed():
    readme, api = PAGES[0].read_text(), (ROOT / "docs" / "api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []
    assert [name for name in COMMANDS if f"`tandem {name}`" not in api] == []


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_tutorial_as_it_is_written(tmp_path):
    script = "\n".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text()))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-euc", script], cwd=tmp_path, env=environment, text=True)
    before, after = (
        json.loads((tmp_path / "runs" / name / "results.json").read_text())["sources"]["default"]["metrics"]["accuracy"]
        for name in ("before", "after")
    )
    assert after["low"] > before["high"]
    assert (tmp_path / "runs" / "tutorial" / "report.html").is_file()
    answer = printed.splitlines()[-1]
    assert "Lisbon" in answer and len(answer.split()) <= 5
