"""Check that the manual's links, keys, launch examples and quoted messages match the product."""

import argparse
import ast
import json
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from config.commands import SESSIONS
from config.compat.async_names import ASYNC_KEYS
from config.compat.older_names import TRANSLATED_KEYS, current_name
from config.compat.precision import DTYPE_KEYS
from config.compat.sft_names import from_sft_name
from config.compat.verl_keys import why_it_cannot_matter
from config.key_patterns import is_under
from config.schema import SETTINGS
from scripts import config_reference
from tests.support.launches import ROOT
from trainer import doctor
from trainer.cli import COMMANDS

README, INDEX, CHANGELOG = ROOT / "README.md", ROOT / "docs" / "README.md", ROOT / "CHANGELOG.md"
PAGES = [
    README,
    ROOT / "CONTRIBUTING.md",
    ROOT / "examples" / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def name_of(page):
    return str(page.relative_to(ROOT))


def test_the_config_reference_is_that_of_the_schema():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert page == "\n".join(config_reference.page()), "run `make docs`"


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=name_of)
def test_a_pages_links_and_files_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    for file in re.findall(
        r"(?<![\w/=])(?:examples|trainer|workers|rollout|config|tests)/[\w/]+\.(?:py|sh|yaml)\b",
        text,
    ):
        assert (ROOT / file).exists(), file


KEYS = [*SETTINGS, *TRANSLATED_KEYS, *ASYNC_KEYS, *DTYPE_KEYS]
SECTIONS = {key.partition(".")[0] for key in KEYS} | {"custom_reward_function", "reward_model"}
KEY_PARTS = {part for key in KEYS for part in key.split(".")}
DATA_COLUMNS = {"reward_model.ground_truth", "reward_model.style"}
# These also name a field of OpenAI's requests, and one of the rewards.
FIELDS = {"max_tokens", "length_penalty"}
MODES = {"colocate_async", "separate_async"}
MODULES = {f"trainer.{module}" for module, _ in COMMANDS.values()}
FILE_NAME = re.compile(r".*\.(py|sh|yaml|json|jsonl|md)")


def key_exists(name):
    """Whether the name is a setting, a section, a mapping's entry or an accepted key of verl's."""
    key = current_name(name)
    is_setting_or_section = any(is_under(known, key) for known in KEYS)
    is_in_mapping = any(
        is_under(key, known) for known, setting in SETTINGS.items() if setting.is_mapping
    )
    return is_setting_or_section or is_in_mapping or bool(why_it_cannot_matter(key))


def looks_like_a_key(name):
    """Whether the name starts as a key does, or is a piece of one.

    Plain words such as `path` are too common.
    """
    if name in DATA_COLUMNS | FIELDS | MODULES | MODES or FILE_NAME.fullmatch(name):
        return False
    first, *others = name.removeprefix(".").split(".")
    if others:
        return first in SECTIONS or {first, *others} <= KEY_PARTS
    return first in KEY_PARTS and ("_" in first or name.startswith("."))


SUPERVISED_PAGES = ("sft", "preferences", "preference_data")


SESSION_PAGES = ("session", "serve")


def wrong_keys(text, is_about_sft=False, is_about_sessions=False):
    """Return the keys in inline code that are abbreviated or do not exist.

    SFT's names count where SFT is the topic.
    """
    wrong = []
    for paragraph in re.split(r"\n\n|\n(?=\|)", re.sub(r"(?s)```.*?```", "", text)):
        code = " ".join(re.findall(r"`([^`]+)`", paragraph))
        for name in re.findall(r"(?<![^\s'+])(\.?[a-z_][a-z0-9_.]*?)(?:\.\*)?(?=[\s=]|$)", code):
            is_sft_key = (is_about_sft or "SFT" in paragraph) and key_exists(from_sft_name(name))
            is_short_key = is_about_sessions and key_exists(SESSIONS["session"].setting_of(name))
            is_argument = is_about_sessions and "." not in name
            is_right = key_exists(name) or is_sft_key or is_short_key or is_argument
            if looks_like_a_key(name) and not is_right:
                wrong.append(name)
    return wrong


def test_abbreviated_and_unknown_keys_are_noticed():
    wrong = ["rollout.n", ".n", "lora_alpha", "optim.lr", "data.no_such_key", "trainer.seed.value"]
    right = [
        "actor_rollout_ref.rollout.n=8",
        "algorithm.kl_ctrl.*",
        "custom_reward_function.path",
        "reward.py",
        "path",
    ]
    assert wrong_keys(" ".join(f"`{name}`" for name in [*wrong, *right])) == wrong
    assert wrong_keys("SFT has `optim.lr`, but no `rollout.n=8`.") == ["rollout.n"]


# The generated reference is left out, since it lists each key under a heading that names its
# section.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "configuration"], ids=name_of
)
def test_a_page_names_only_whole_keys_that_exist(page):
    topics = page.stem in SUPERVISED_PAGES, page.stem in SESSION_PAGES
    assert wrong_keys(page.read_text(), *topics) == []


SHELL_BLOCK = re.compile(r"(?s)```sh\n(.*?)```")
HERE_DOCUMENT = re.compile(r"(?ms)^([^\n]*) <<'END'\n(.*?)^END$")
LAUNCH = re.compile(
    r"(?:\btandem |-m trainer\.(?:main_)?)(ppo|sft|dpo|rm|doctor|evaluate) +([^#\s].*)"
)
RECIPE = re.compile(r"(?:TANDEM_ENTRY=(\w+) )?(examples/(?!ray/)\w+/\w+\.sh)(.*)")
# This stands in for Python in a recipe. It answers the question about the device, and prints the
# launch's arguments.
ECHO_ARGUMENTS = """#!/bin/bash
if [[ $1 == -c ]]; then echo cpu; elif [[ $2 == trainer.doctor ]]; then printf '%s\\0' "${@:3}"; fi
"""


def launch_examples(page):
    """Return the commands in a page's shell blocks that take a launch's overrides."""
    script = HERE_DOCUMENT.sub("", "\n".join(SHELL_BLOCK.findall(page.read_text())))
    commands = script.replace("\\\n", " ").splitlines()
    return [command for command in commands if LAUNCH.search(command) or RECIPE.search(command)]


def entry_and_arguments(command, folder):
    """Return the entry point that a command reaches, and its arguments.

    A recipe is run to find them.
    """
    if launch := LAUNCH.search(command):
        return launch[1], shlex.split(launch[2], comments=True)
    entry, recipe, overrides = RECIPE.search(command).groups()
    python = folder / "python"
    python.write_text(ECHO_ARGUMENTS)
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python), "TANDEM_ENTRY": "doctor"}
    printed = subprocess.check_output(
        [ROOT / recipe, *shlex.split(overrides, comments=True)], env=environment
    )
    return entry, printed.decode().split("\0")[:-1]


def without_own_flags(entry, arguments):
    """Return the arguments without the flags that the doctor's check of the config refuses."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    with_values = {"doctor": ["--only", "--gpu-memory"], "evaluate": ["--out", "--right-from"]}
    for flag in with_values.get(entry, ["--cfg"]):
        parser.add_argument(flag)
    for flag in ["--json", "--fetch", "--rehearse"] if entry == "doctor" else []:
        parser.add_argument(flag, action="store_true")
    return parser.parse_known_args(arguments)[1]


@pytest.mark.parametrize(
    ("page", "command"),
    [
        pytest.param(page, command, id=f"{name_of(page)}-{number}")
        for page in PAGES
        for number, command in enumerate(launch_examples(page), start=1)
    ],
)
def test_a_launch_example_passes_the_config_checks(tmp_path, monkeypatch, capfd, page, command):
    monkeypatch.chdir(tmp_path)
    for writer, content in HERE_DOCUMENT.findall(page.read_text()):
        if writer.startswith("cat > "):
            (tmp_path / writer.removeprefix("cat > ")).write_text(content)
    entry, arguments = entry_and_arguments(command, tmp_path)
    implied = ["--entry", entry] if entry in ("sft", "dpo", "rm") else []
    implied += ["trainer.val_only=true"] if entry == "evaluate" else []
    arguments = ["--only", "config", *without_own_flags(entry, arguments), *implied]
    if "trainer.plugins" in command:  # What a plugin registers must not leak into other tests.
        fork = multiprocessing.get_context("fork").Process(target=doctor.main, args=[arguments])
        fork.start()
        fork.join()
        assert fork.exitcode == 0
    else:
        doctor.main(arguments)
    printed = capfd.readouterr().out
    assert printed and "no effect" not in printed


def test_examples_that_train_differently_have_run_folders_of_their_own():
    """A reader goes through the pages in one folder, where a finished run is not trained again."""
    launches = {}
    for page in PAGES:
        for command in launch_examples(page):
            launch = LAUNCH.search(command)
            if not launch or launch[1] in ("doctor", "evaluate") or "--cfg" in command:
                continue
            words = set(shlex.split(launch[2].replace("-name=", "-name "), comments=True))
            named = {word for word in words if word.startswith("trainer.default_local_dir=")}
            folder = "".join(named).partition("=")[2] or "runs/demo" * ("demo" in words)
            launches.setdefault(folder, {}).setdefault(page.name, frozenset(words - named))
    del launches[""]
    shared = {
        folder: [*by_page] for folder, by_page in launches.items() if len({*by_page.values()}) > 1
    }
    assert len(launches) > 30 and shared == {}


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def strings_in_source():
    """Return every string of the product but the docstrings. An f-string's fields become `{}`."""
    strings = []
    for package in ("config", "reward", "rollout", "single_controller", "trainer", "workers"):
        for file in (ROOT / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.JoinedStr):
                    parts = (part.value if is_text(part) else "{}" for part in node.values)
                    strings.append("".join(parts))
                elif is_text(node) and node not in docstrings:
                    strings.append(node.value)
    return strings


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    first_cells = re.findall(
        r"(?m)^\| (`.*?) \|", (ROOT / "docs" / "troubleshooting.md").read_text()
    )
    # A message of another program is followed by that program's name in parentheses.
    quotes = [
        quote
        for quote, origin in re.findall(r"`([^`]+)`( \()?", "\n".join(first_cells))
        if not origin
    ]
    source = "\n".join(string.replace("\n", " ") for string in strings_in_source())
    missing = [
        quote
        for quote in quotes
        if not re.search(".*".join(map(re.escape, quote.split(" ... "))), source)
    ]
    assert quotes and missing == []


def test_the_index_lists_every_page():
    links = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", INDEX.read_text())
    listed = {(INDEX.parent / link).resolve() for link in links}
    assert {*PAGES, CHANGELOG} - listed == {README, INDEX}


def test_the_api_page_lists_every_command():
    api = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in COMMANDS if f"`tandem {name}`" not in api] == []


def test_the_readme_stays_short():
    assert len(README.read_text().splitlines()) < 100


GPU_CAVEAT = re.compile(
    r"\b(not|never|nothing|none|neither)\b[^.|]{0,40}\b(run|tested) on (a|any) (real )?GPU"
    r"|\b(run|tested) only on (a )?CPU|\bon CPUs only",
    re.IGNORECASE,
)


def test_the_state_of_gpu_testing_stands_in_the_readme_and_on_its_page_alone():
    texts = {name_of(page): " ".join(page.read_text().split()) for page in PAGES}
    with_caveat = [name for name, text in texts.items() if GPU_CAVEAT.search(text)]
    assert with_caveat == ["README.md", "docs/gpu.md"]


def test_every_benchmark_is_named_by_a_page_or_used_by_other_code():
    benchmarks = [file for file in ROOT.glob("benchmarks/*.py") if file.stem != "__init__"]
    users = [*PAGES, ROOT / "Makefile", *ROOT.glob("benchmarks/**/*.py")]
    named = set()
    for user in users:
        found = re.findall(r"benchmarks(?:\.| import )(\w+)|(\w+)\.py['\"]", user.read_text())
        named |= {module or file for module, file in found} - {user.stem}
    assert [file.name for file in benchmarks if file.stem not in named] == []


def test_the_benchmarks_that_pages_name_exist():
    text = "\n".join(page.read_text() for page in [*PAGES, CHANGELOG])
    names = set(re.findall(r"\bbenchmarks\.(\w+)", text))
    assert {name for name in names if not (ROOT / "benchmarks" / f"{name}.py").exists()} == set()


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_tutorial_as_it_is_written(tmp_path):
    script = "\n".join(SHELL_BLOCK.findall((ROOT / "docs" / "tutorial.md").read_text()))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(
        ["bash", "-euc", script], cwd=tmp_path, env=environment, text=True
    )

    def accuracy(name):
        results = json.loads((tmp_path / "runs" / name / "results.json").read_text())
        return results["sources"]["default"]["metrics"]["accuracy"]

    assert accuracy("after")["low"] > accuracy("before")["high"]
    assert (tmp_path / "runs" / "tutorial" / "report.html").is_file()
    answer = printed.splitlines()[-1]
    assert "Lisbon" in answer and len(answer.split()) <= 5


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_tutorial_from_python_as_it_is_written(tmp_path):
    blocks = re.findall(
        r"(?s)```python\n(.*?)```", (ROOT / "docs" / "tutorial_python.md").read_text()
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, text=True
    )
    before, after = map(float, re.search(r"(?m)^([\d.]+) -> ([\d.]+)$", printed).groups())
    assert after > before and f"'accuracy': {after:.2f}"[:-1] in printed.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_tutorial_of_an_idea_as_it_is_written(tmp_path):
    script = "\n".join(SHELL_BLOCK.findall((ROOT / "docs" / "tutorial_idea.md").read_text()))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-euc", script], cwd=tmp_path, env=environment, check=True)
    last_lines = [
        (tmp_path / f"runs/hesitant/{job}/metrics.jsonl").read_text().splitlines()[-1]
        for job in (0, 1)
    ]
    baseline, idea = (json.loads(line)["data"]["actor/trained_share"] for line in last_lines)
    assert 0 < idea < baseline == 1
    assert "plugins.hesitant.min_entropy" in (tmp_path / "runs/hesitant/report.html").read_text()
