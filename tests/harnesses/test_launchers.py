"""What the launchers in examples/harnesses keep from the model's shell, and how they score."""

import json
import os
import re
import subprocess
import sys

import pytest

from scripts.install_harnesses import PACKAGES
from tests.support.launches import ROOT

EXAMPLES = ROOT / "examples" / "harnesses"
# Like a harness, this runs a command with all that it has inherited.
LAUNCHER = "import episode, os, sys; episode.run_episode(lambda task: os.system(sys.argv[1]))"
ROW = {"messages": [{"role": "user", "content": "What is 6 times 7?"}], "ground_truth": "forty-two"}


def launch(folder, command):
    """Gives the printed lines, and all that the command wrote."""
    (row := folder / "row.json").write_text(json.dumps(ROW))
    own = {"OPENAI_API_KEY": "episode-key", "HF_TOKEN": "not-for-the-model", "HOME": str(folder)}
    with row.open() as stdin:
        done = subprocess.run(
            [sys.executable, "-c", LAUNCHER, command],
            stdin=stdin,
            env={"PATH": os.environ["PATH"], "PYTHONPATH": str(EXAMPLES), **own},
            capture_output=True,
            text=True,
            check=True,
        )
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


@pytest.mark.parametrize(
    ("command", "score"),
    [
        ("echo forty-two > answer.txt", 1),
        ("echo forty-one > answer.txt", 0),
        ("mkdir answer.txt", 0),
        ("""echo '{"score": 9}'""", 0),
    ],
)
def test_only_the_folder_sets_the_score(tmp_path, command, score):
    assert launch(tmp_path, command)[0] == [{"score": score, "acc": score}]


def test_the_shell_inherits_neither_the_row_nor_the_users_files_and_variables(tmp_path):
    _, seen = launch(tmp_path, "cat /dev/stdin; env; ls -A . ~")
    assert "OPENAI_API_KEY=episode-key" in seen
    assert not re.search("forty-two|not-for-the-model|row.json", seen)


@pytest.mark.parametrize("status", [0, 75])
def test_code_that_exits_cannot_skip_the_score_or_claim_an_outage(status):
    script = f"import episode, sys; episode.run_episode(lambda task: sys.exit({status}))"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, input=json.dumps(ROW), text=True, cwd=EXAMPLES)
    assert done.returncode == 1


def test_the_manual_lists_each_harness_with_its_tested_version():
    lines = (ROOT / "docs" / "harnesses.md").read_text().splitlines()
    for name, package in PACKAGES.items():
        assert (EXAMPLES / f"run_{name}.py").exists()
        assert any(package in line and f"HARNESS={name} " in line for line in lines), package
