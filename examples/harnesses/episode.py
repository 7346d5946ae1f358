"""What the launchers share: a fresh folder for the task, a bare environment, and the score.

A harness works on the row's last message, and earns 1 if it leaves the ground truth in answer.txt.
To train on tasks of your own, fill the folder before `solve`, and change `score`.
A launcher imports its library inside `solve`, so that the library sees only the bare environment.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

ANSWER = "answer.txt"
KEPT_VARIABLES = ("PATH", "LANG", "TMPDIR", "NO_PROXY", "no_proxy")
ENDPOINT = ("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY")
OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def run_episode(solve: Callable[[str], None]) -> None:
    """Calls `solve` with the task, in an empty working folder, and prints the score."""
    row = json.load(sys.stdin)
    task = f"{row['messages'][-1]['content']} Write only the answer to {ANSWER}."

    # The model's commands inherit these descriptors. They must not read the row or print a score.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        home, folder = Path(root, "home"), Path(root, "work")
        home.mkdir()
        folder.mkdir()
        reset_environment(home)
        try:
            with chdir(folder):
                solve(task)
        except SystemExit:
            # The model's own code can exit, and Tandem would not read every status as a loss.
            sys.exit(1)
        reward = score(folder, row["ground_truth"])
    print(json.dumps({"score": reward, "acc": reward}), file=results, flush=True)


def reset_environment(home: Path) -> None:
    """Keeps your own logins, settings and proxies from the harness, and from the model's shell."""
    names = (*KEPT_VARIABLES, *ENDPOINT)
    kept = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.clear()
    os.environ.update(kept, HOME=str(home), **OFFLINE)


def score(folder: Path, ground_truth: object) -> float:
    answer = folder / ANSWER
    written = answer.read_text(errors="replace") if answer.is_file() else None
    return float(written is not None and written.strip() == str(ground_truth))


def run_program(*command: str, stdin: str = "") -> None:
    """Fails without a traceback, so that the harness's own error is the last line shown."""
    if subprocess.run(command, input=stdin, text=True).returncode:
        sys.exit(1)


def shell(command: str) -> str:
    """Runs a shell command in the working folder, and returns its output.

    Args:
        command: The command, for bash.
    """
    try:
        done = subprocess.run(["bash", "-c", command], capture_output=True, timeout=60)
    except subprocess.TimeoutExpired:
        return "The command took over 60 seconds."
    return (done.stdout + done.stderr).decode(errors="replace")[-2000:]
