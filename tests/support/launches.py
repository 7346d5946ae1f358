"""Launch lines and a task that a tiny random model learns in a few steps."""

import importlib.util
import json
import os
import pty
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from config.command_line import Parser
from config.load import load_config, load_jobs
from trainer.checks.settings import setting_problems

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
RAY = "trainer.launcher=ray"
"""The tasks below run in one process, unless a test adds this."""
GAP = "rollout_corr/log_prob_abs_diff"
REQUIRED = ["data.train_files=train.parquet", f"{MODEL}.path=model"]
needs_vllm = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="vLLM is not installed"
)
LETTER_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return sum(character.isascii() and character.isalpha() for character in solution_str) / 6
"""


def config_with(*overrides):
    return load_config([*REQUIRED, *overrides])


def job_of(*arguments):
    """The config of a command line, after all checks that need no file."""
    options = Parser("test", "", entry=None).parse_intermixed_args(list(map(str, arguments)))
    [config] = load_jobs(options, setting_problems)
    return config


def train(*arguments, **options):
    """Run a command line in this process. `worker_class` may name another worker."""
    from trainer.run.launch import launch  # Many tests of this file's users need no torch.

    launch(job_of(*arguments), **options)


def verl_row(question, truth="1", data_source="letters", **extra_info):
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": question}],
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": extra_info or None,
    }


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def letter_task(folder, model, reward=LETTER_REWARD):
    """Overrides for a task whose reward is the share of letters among six tokens."""
    (folder / "reward.py").write_text(reward)
    rows = [verl_row(f"Say {n}" + "!" * (n % 4), index=n) for n in range(23)]
    write_parquet(folder / "train.parquet", rows)
    write_parquet(folder / "val.parquet", [verl_row(f"Write {n}", index=n) for n in range(3)])
    return [
        f"data.train_files={folder}/train.parquet",
        f"data.val_files={folder}/val.parquet",
        "data.train_batch_size=7",
        "data.max_prompt_length=32",
        "data.max_response_length=6",
        f"custom_reward_function.path={folder}/reward.py",
        "reward.num_workers=1",
        f"{MODEL}.path={model}",
        f"{ACTOR}.optim.lr=5e-3",
        f"{ROLLOUT}.n=8",
        f"{ROLLOUT}.name=hf",
        "algorithm.adv_estimator=grpo",
        "trainer.device=cpu",
        "trainer.launcher=local",
        "trainer.precision=fp32",
        "trainer.total_training_steps=16",
        f"trainer.default_local_dir={folder}/run",
    ]


def sft_task(folder, model):
    rows = [{"question": f"Say {n}", "answer": "odd" if n % 2 else "even"} for n in range(10, 50)]
    return [
        f"model.path={model}",
        f"data.train_files={write_parquet(folder / 'pairs.parquet', rows)}",
        "data.val_fraction=0.2",
        "data.train_batch_size=8",
        "data.max_length=64",
        "optim.lr=3e-3",
        "trainer.device=cpu",
        "trainer.launcher=local",
        "trainer.precision=fp32",
        "trainer.total_epochs=9",
        f"trainer.default_local_dir={folder}/run",
    ]


def read_metrics(folder):
    lines = read_lines(folder / "run" / "metrics.jsonl")
    assert len({line["step"] for line in lines}) == len(lines), "a step was logged twice"
    return {line["step"]: line["data"] for line in lines}


def series(metrics, name):
    return [data[name] for data in metrics.values() if name in data]


def assert_reward_rises(metrics):
    scores = series(metrics, "critic/score/mean")
    assert np.mean(scores[-3:]) > np.mean(scores[:3]) + 0.3, scores


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.1)


def command(module, *arguments):
    return [sys.executable, "-m", f"trainer.{module}", *map(str, arguments)]


def run_command(module, *arguments, cwd=None, env=None):
    environment = {**os.environ, **(env or {})}
    return subprocess.run(
        command(module, *arguments),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )


def resumed_copy(line, folder, step):
    """The metrics of the same run, from `step` on, taken up there in a folder of its own."""
    train(
        *line,
        f"trainer.resume_from_path={folder}/run/global_step_{step}",
        f"trainer.default_local_dir={folder}/again/run",
    )
    return read_metrics(folder / "again")


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def on_a_terminal(arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 2**16):
            shown += chunk
    assert process.wait() == 0, shown.decode()[-3000:]
    return shown.decode()
