"""What a run records of the user's code, and of the versions."""

import functools
import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import pytest

from config.secrets import remembered
from config.secrets_in_code import code_without_secrets
from tandem.inputs import Inputs
from tandem.sources import source_of
from tests.support.launches import ROLLOUT, config_with
from trainer.run import code_copy
from trainer.run.code_copy import CodeCopy
from trainer.run.provenance import ProvenanceRecorder
from trainer.run.user_files import user_files
from trainer.run.versions import commits, packages
from trainer.storage.provenance import USER, Commit, read_provenance

REWARD = "reward.custom_reward_function.path"
BONUS = 0.25
WORDS = {"yes", "no", "maybe"}


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def copied(*overrides):
    return CodeCopy(user_files(config_with(*overrides))).without_secrets()


def test_the_named_files_and_their_local_imports_are_found_without_running_them():
    write(
        {
            "task/score.py": "import json, numpy, trainer.plugins\nfrom lib import parse\n"
            "raise SystemExit\ndef f():\n    import late",
            "task/lib/__init__.py": "",
            "task/lib/parse.py": "from . import deep\nfrom ..up import x",
            "task/lib/deep.py": "import lib.parse\nnot python at all",
            "task/up.py": "",
            "task/unused.py": "",
            "late.py": "",
            "tools.yaml": "tools:\n  - class_name: calculator.Calculator",
            "calculator.py": "",
            "own.py": "",
            "agent.sh": "python late.py helper.py",
            "helper.py": "",
        }
    )
    files = copied(
        f"{REWARD}=task/score.py",
        f"environments.plain.{ROLLOUT}.multi_turn={{enable:true,tool_config_path:tools.yaml}}",
        f"environments.own.{REWARD}=own.py",
        f"environments.own.{ROLLOUT}.agent.command='bash agent.sh'",
    )
    imported = ["lib/__init__.py", "lib/parse.py", "late.py", "lib/deep.py", "up.py"]
    assert set(files) == {
        REWARD,
        *(f"{REWARD}: {name}" for name in imported),
        f"environments.plain.{ROLLOUT}.multi_turn.tool_config_path",
        f"environments.plain.{ROLLOUT}.multi_turn.tool_config_path: calculator.py",
        f"environments.own.{REWARD}",
        f"environments.own.{ROLLOUT}.agent.command",
        f"environments.own.{ROLLOUT}.agent.command: helper.py",
    }
    assert files[REWARD].text == Path("task/score.py").read_text()


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = "@"',
        "token: str = '@'",
        'client = Client(base_url=url, api_key="@")',
        'os.environ["JUDGE_TOKEN"] = "@"',
        'os.getenv("JUDGE_TOKEN", "@")',
        'os.getenv("JUDGE_TOKEN") or "@"',
        'headers = {"Authorization": "Bearer @"}',
        'KEY = (\n    "@"\n)',
        'API_KEYS: list[str] = [\n    "first",\n    "@",\n]',
        'API_KEYS = {"judge": "@"}',
        'post(url, auth=("me", "@"))',
        'url = "https://me:@@host/v1"',
        'dsn_text = "host=db password=@ port=1"',
        '"args": ["--token", "@"]',
        "# curl --api-key @",
        "-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_credential_in_code_is_hidden_and_not_remembered(line):
    hidden = code_without_secrets(line.replace("@", "zq81xw77", 1), is_python=True)
    assert "zq81" not in hidden and "<hidden>" in hidden and "zq81xw77" not in remembered()


@pytest.mark.parametrize("line", ['x = "@"', "call('@', 1)", "judge: @", "# Use @ here.", "X=@"])
@pytest.mark.parametrize(
    "key",
    [
        "8f3kQ9zLm2Xv7RtB1nWc5YhJ0pDs4GaE6uKi8oTq",
        "9c1185a5c5e9fc54612808977ee8f548",
        "wJalrXUtnFEMI/K7MDENG+bPxRfiCYz3Lq8vTn2Hd",
    ],
)
def test_a_long_random_word_is_hidden_under_any_name(line, key):
    hidden = code_without_secrets(line.replace("@", key), is_python=True)
    assert hidden == line.replace("@", "<hidden>")


def test_ordinary_code_stays_as_it_is():
    code = (
        'best = max(rows, key=score_of_the_whole_row)\nkey = "answer"\ntoken = tokens[0]\n'
        'eos_token = "<|im_end|>"\nmax_tokens = 100000\napi_key = os.environ["OPENAI_API_KEY"]\n'
        'model = "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8"\n'
        'kind = "Qwen2_5_VLForConditionalGeneration"\nfile = "runs/gsm8k_20250101T120000Z/best"\n'
        'letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"\n'
        'pattern = r"<answer>([A-Za-z0-9+/_-]{1,40})</answer>|####(-?[0-9.,]+)"\n'
        'prompt = "Think step by step, and then give 1 number between the answer tags."\n'
    )
    assert code_without_secrets(code, is_python=True) == code
    assert code_without_secrets("password: swordfish", is_python=False) == "password: <hidden>"


def test_a_copy_is_bounded_and_still_shows_every_change(monkeypatch):
    monkeypatch.setattr(code_copy, "MOST_FILES", 5)
    monkeypatch.setattr(code_copy, "LARGEST_TOTAL", 100)
    files = {"a.py": "x" * 60, "b.py": "y" * 60, "c.bin": "\0", ".env": "A=b"}
    files |= {"d.py": "password = 'swordfish'", "e.py": "", "f.py": ""}
    write(files)
    before = CodeCopy({name: Path(name) for name in files}).without_secrets()
    texts = {name: file.text for name, file in before.items() if file.text is not None}
    assert texts == {"a.py": "x" * 60, "d.py": "password = '<hidden>'"}
    write({name: f"{text}z" for name, text in files.items()} | {"d.py": "password = 'catfish'"})
    after = CodeCopy({name: Path(name) for name in files}).without_secrets()
    assert len(before) == 6 and all(before[name].digest != after[name].digest for name in before)


def is_known(word):
    return word in WORDS


def reward(completions, scale, **_):
    return [scale * is_known(text) + BONUS for text in completions]


def test_functions_given_to_the_python_api_are_kept_as_source(tmp_path):
    namespace = {"__name__": "__main__"}
    exec("def typed(completions): return [1]", namespace)
    inputs = Inputs(tmp_path, [])
    inputs.add_code([functools.partial(reward, scale=3), namespace["typed"]], None, None)
    text = copied(*inputs.arguments)["reward.functions"].text
    for part in ("def reward(", "def is_known(", "BONUS = 0.25", "scale = 3", "{'maybe', 'no', "):
        assert part in text
    assert re.search("no source of typed.\n.*digest", text) and "pickle" not in text


@pytest.mark.parametrize("name", ["credentials.py", "secrets/judge.py"])
def test_a_private_file_is_no_part_of_a_copy_or_of_a_functions_source(name, monkeypatch):
    module = ModuleType("private")
    module.__file__ = str(Path(name).absolute())
    monkeypatch.setitem(sys.modules, "private", module)

    def kept(value):
        write({name: f"JUDGE = {value!r}\ndef get(): return JUDGE"})
        exec(Path(name).read_text(), vars(module))
        assert CodeCopy({name: Path(name)}).without_secrets()[name].text is None
        exec("def read(): return module.JUDGE", caller := {"module": module})
        return source_of({"get": module.get, "read": caller["read"]}).text

    assert "zq81" not in kept("zq81xw77") != kept("zq81xw78")


def test_the_commit_and_the_packages_are_those_that_git_and_pip_name():
    def git(*arguments):
        settings = ["-c", "user.name=a", "-c", "user.email=a@example.invalid"]
        return subprocess.check_output(["git", *settings, *arguments], text=True).strip()

    write({"src/score.py": "1"})
    git("init", "-q")
    assert USER not in commits([Path("src/score.py")])
    git("add", ".")
    git("commit", "-qm", "Start")
    write({"untracked.txt": ""})
    assert commits([])[USER] == Commit(git("rev-parse", "HEAD"), is_dirty=False)
    write({"src/score.py": "22"})
    assert commits([Path("src/score.py")])[USER].is_dirty
    assert all(packages()[name] == version(name) for name in ("torch", "hydra-core", "pyyaml"))


def test_a_resume_keeps_each_code_with_its_step_and_a_failure_leaves_no_wrong_record(
    tmp_path, monkeypatch, caplog
):
    config = config_with(f"{REWARD}=score.py")

    def start(code, step):
        write({"score.py": code})
        recorder = ProvenanceRecorder(config)
        write({"score.py": "edited while the data loads"})
        recorder.write(tmp_path, config, {}, {}, step, is_continued=bool(step))
        return [(one.step, one.code[REWARD].text) for one in read_provenance(tmp_path)]

    assert start("a", 0) == start("a", 5) == [(0, "a")]
    assert start("b", 10) == [(0, "a"), (10, "b")]
    assert start("a", 20) == [(0, "a"), (10, "b"), (20, "a")]
    assert len(json.loads(Path("provenance.json").read_text())["texts"]) == 2
    assert start("c", 10) == [(0, "a"), (10, "c")]
    Path(".provenance.json.partial").mkdir()
    assert start("d", 30) == [] and "provenance.json cannot be written" in caplog.text
    monkeypatch.setattr("trainer.run.provenance.user_files", lambda _: 1 / 0)
    assert start("e", 40) == [] and "division by zero" in caplog.text
