"""Launches on tasks that verifiers and reasoning-gym give by name."""

import os
import subprocess

import psutil
import pytest

from tests.support.launches import (
    ROOT,
    assert_reward_rises,
    command,
    letter_task,
    read_metrics,
    resumed_copy,
    series,
    train,
    wait_until,
)
from tests.support.peers import needs_verifiers

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "verifiers" / "pick_word.py"
LETTERS = """
import verifiers.v1 as vf

__all__ = ["Letters"]

class Say(vf.Task[vf.TaskData]):
    @vf.reward
    async def letters(self, trace):
        return sum(one.isascii() and one.isalpha() for one in trace.last_reply) / 6

class Letters(vf.Taskset[Say, vf.TasksetConfig]):
    def load(self):
        return [Say(vf.TaskData(prompt=f"Say {n}")) for n in range(30)]
"""


def hosts_below(process):
    children = process.children(recursive=True)
    return [one for one in children if "environments.verifiers" in " ".join(one.cmdline())]


def line_for(entry, folder, model):
    line = [one for one in letter_task(folder, model) if "custom_reward_function" not in one]
    return [*line, f"data.train_files={entry}", f"data.val_files={entry}", "trainer.test_freq=8"]


@needs_verifiers
@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_a_project_of_verifiers_is_learnt_and_resumed(tmp_path, tiny_model, mode):
    package = tmp_path / "say-letters" / "say_letters"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(LETTERS)
    line = line_for(f"verifiers:{package.parent}", tmp_path, tiny_model())
    line += [f"trainer.v1.trainer_mode={mode}", "trainer.save_freq=14"]
    train(*line)
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert not any(series(metrics, "reward/failures"))
    held_out = series(metrics, "val-aux/verifiers/say-letters/letters/mean@1")
    assert held_out[-1] > held_out[0]
    assert 16 in resumed_copy(line, tmp_path, 14)
    assert not hosts_below(psutil.Process())


@needs_verifiers
def test_a_killed_run_on_ray_leaves_no_host_and_no_folder(tmp_path, tiny_model):
    line = line_for(f"verifiers:{EXAMPLE}", tmp_path, tiny_model())
    line += ["trainer.launcher=ray", "data.max_prompt_length=128", "data.generated_rows=40"]
    temporary, metrics = tmp_path / "temporary", tmp_path / "run" / "metrics.jsonl"
    temporary.mkdir()
    variables = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command("main_ppo", *line), env=variables) as run:
        try:
            wait_until(lambda: run.poll() is not None or (metrics.exists() and metrics.read_text()))
            hosts = hosts_below(psutil.Process(run.pid))
            assert hosts and list(temporary.glob("*/runtimes"))
        finally:
            run.kill()
    wait_until(lambda: not list(temporary.glob("*/runtimes")), 60)
    assert not psutil.wait_procs(hosts, 10)[1]


@needs_verifiers
def test_both_libraries_in_one_mix(tmp_path, tiny_model):
    entries = {"gym": "reasoning-gym:chain_sum", "words": f"verifiers:{EXAMPLE}"}
    line = [one for one in line_for("", tmp_path, tiny_model()) if "_files=" not in one]
    for name, entry in entries.items():
        line += [f"+environments.{name}.data.{split}_files={entry}" for split in ("train", "val")]
    sizes = ["data.generated_rows=40", "data.max_prompt_length=256", "data.train_batch_size=2"]
    train(*line, *sizes, "trainer.total_training_steps=1")
    metrics = read_metrics(tmp_path)
    assert series(metrics, "reward/failures") == [0]
    for field in ("gym/acc", "words/words_named"):
        assert (
            len(series(metrics, f"val-{'core' if 'acc' in field else 'aux'}/{field}/mean@1")) == 2
        ), metrics
