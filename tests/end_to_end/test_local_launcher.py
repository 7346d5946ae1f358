"""`trainer.launcher=local`: one device in the driver's own process."""

import os
import pty
import re
import signal
import subprocess
import sys
import traceback
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

from config.errors import TemporaryError, UserError
from single_controller.base import Dispatch, register
from tandem_internal.machine import STOP_SIGNALS
from tests.support.launches import (
    ACTOR,
    GAP,
    RAY,
    ROLLOUT,
    command,
    config_with,
    letter_task,
    needs_vllm,
    read_metrics,
    series,
    sft_task,
    train,
)
from trainer.checks.settings import setting_notes
from workers.colocated import ColocatedWorker

PLUGIN = """
import random
import numpy as np
from trainer.plugins import register_estimator, register_policy_loss

@register_estimator("noisy")
def noisy(batch, config):
    scores = batch.scores - random.random() + np.random.normal(size=len(batch.scores))
    advantages = batch.spread(scores)
    return advantages, advantages

@register_estimator("stopping")
def stopping(batch, config):
    rows_seen = len(batch.scores)
    breakpoint()
    return noisy(batch, config)

@register_policy_loss("stopping")
def stopping_loss(inputs, config):
    tokens_seen = len(inputs.log_probs)
    breakpoint()
    return -inputs.advantages * inputs.log_probs, {}

@register_policy_loss("raising")
def raising(inputs, config):
    return {}["out of memory"]
"""
AGENT_WITH_A_TOOL = """
from trainer.plugins import ToolCall

async def run(row, talk):
    reply = await talk.generate()
    return int(await talk.call_tool(ToolCall("count", {"text": reply.text})))
"""
WITHOUT_RAY = """
import sys
from trainer import evaluate, main_ppo, main_sft

line, sft_line, folder = {line!r}, {sft_line!r}, {folder!r}
main_ppo.main(line)
main_ppo.main([*line, "trainer.total_training_steps=3"])
main_ppo.main([*line, f"trainer.replay_episodes={{folder}}/run/episodes/step_1.npz"])
evaluate.main([*line, "--out", f"{{folder}}/evaluation"])
main_sft.main(sft_line)
assert not [name for name in sys.modules if name.partition(".")[0] == "ray"]
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    (file := tmp_path_factory.mktemp("plugin") / "plugin.py").write_text(PLUGIN)
    return f"trainer.plugins={file}"


def test_it_gives_the_numbers_of_one_ray_worker_and_each_resumes_the_other(
    ray_cluster, tmp_path, tiny_model, plugin, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # Only the local worker would follow it.

    def result(name, launchers_by_last_step):
        (folder := tmp_path / name).mkdir()
        line = [
            *letter_task(folder, tiny_model()),
            plugin,
            "algorithm.adv_estimator=noisy",
            f"{ACTOR}.use_kl_loss=true",
        ]
        for step, launcher in launchers_by_last_step.items():
            train(*line, f"trainer={{launcher:{launcher},total_training_steps:{step}}}")
        weights = load_file(folder / "run/global_step_4/actor/huggingface/model.safetensors")
        return series(read_metrics(folder), "actor/grad_norm"), weights

    in_turns = result("in_turns", {1: "local", 3: "ray", 4: "local"})
    torch.testing.assert_close(in_turns, result("local", {4: "local"}), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["hf", pytest.param("vllm", marks=needs_vllm)])
def test_no_command_imports_ray_and_the_engine_starts_again_in_one_process(
    tmp_path, tiny_model, engine
):
    (tmp_path / "sft").mkdir()
    line = [
        *letter_task(tmp_path, tiny_model()),
        f"{ROLLOUT}.name={engine}",
        "trainer={total_training_steps:2,save_episodes:[1]}",
    ]
    sft_line = [*sft_task(tmp_path / "sft", tiny_model()), "trainer.total_training_steps=1"]
    program = WITHOUT_RAY.format(line=line, sft_line=sft_line, folder=str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    gaps = series(read_metrics(tmp_path), GAP)
    assert len(gaps) == 3 and max(gaps) < 1e-3
    assert (tmp_path / "evaluation/results.json").exists()
    assert (tmp_path / "run/replay/metrics.jsonl").exists()
    assert "INFO" not in done.stdout + done.stderr
    assert ("INFO" in (tmp_path / "run/logs/rank_0.log").read_text()) == (engine == "vllm")


def test_an_exception_keeps_its_type_and_traceback_and_the_process_is_left_clean(
    tmp_path, tiny_model, plugin
):
    environment = dict(os.environ)
    with pytest.raises(KeyError, match="out of memory") as error:
        train(
            *letter_task(tmp_path, tiny_model()), plugin, f"{ACTOR}.policy_loss.loss_mode=raising"
        )
    frames = {frame.name for frame in traceback.extract_tb(error.tb)}
    assert {"fit", "update_actor", "raising"} < frames
    assert (dict(os.environ), torch.distributed.is_initialized()) == (environment, False)


def test_tools_leave_no_process_behind(tmp_path, tiny_model):
    (tmp_path / "tools.py").write_text("def count(text: str) -> int:\n    return len(text)")
    (tmp_path / "agent.py").write_text(AGENT_WITH_A_TOOL)
    agent = [
        f"{ROLLOUT}.multi_turn.function_tool_path={tmp_path}/tools.py",
        f"{ROLLOUT}.agent.path={tmp_path}/agent.py",
    ]
    before = set(psutil.Process().children())
    train(*letter_task(tmp_path, tiny_model()), *agent, "trainer.total_training_steps=1")
    assert read_metrics(tmp_path)[1]["critic/score/max"] > 0
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_breakpoint_stops_on_the_terminal_without_the_bars(tmp_path, tiny_model, plugin):
    stopping = ["algorithm.adv_estimator=stopping", f"{ACTOR}.policy_loss.loss_mode=stopping"]
    arguments = command("main_ppo", *letter_task(tmp_path, tiny_model()), plugin, *stopping)
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    environment.pop("PYTHONBREAKPOINT", None)
    process = subprocess.Popen(
        arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    answers, shown = ["p 'rows', rows_seen", "c", "p 'tokens', tokens_seen > 100", "q"], ""
    with suppress(OSError):
        while chunk := os.read(ours, 2**16):
            shown += chunk.decode(errors="replace")
            if shown.endswith("(Pdb) "):
                os.write(ours, f"{answers.pop(0)}\n".encode())
    assert (process.wait(), answers) == (130, []), shown[-2000:]
    bars, _, debugging = shown.partition("(Pdb) ")
    assert "('rows', 56)" in debugging and "('tokens', True)" in debugging
    assert "\u2501" in bars and "\u2501" not in debugging and "Traceback" not in debugging


def test_under_ray_a_breakpoint_says_how_to_get_one(ray_cluster, tmp_path, tiny_model, plugin):
    line = [
        *letter_task(tmp_path, tiny_model()),
        plugin,
        RAY,
        f"{ACTOR}.policy_loss.loss_mode=stopping",
    ]
    with pytest.raises(
        UserError, match=r"plugin.py, line \d+, ran in a Ray worker.*trainer.launcher=local"
    ):
        train(*line)


def test_a_signal_abandons_the_rollout_and_saves(tmp_path, tiny_model):
    class Signalled(ColocatedWorker):
        @register(Dispatch.ONE_TO_ALL)
        def start_engine(self, settings):
            super().start_engine(settings)
            self.generation._broadcast = self.signal_and_wait

        def signal_and_wait(self, changes):
            # From step 2 on, no request reaches the engine.
            if self.training.learners["actor"].version:
                os.kill(os.getpid(), signal.SIGUSR1)
                return None
            return changes

    line = [*letter_task(tmp_path, tiny_model()), "trainer.val_before_train=false"]
    try:
        with pytest.raises(TemporaryError, match=r"Stopped by SIGUSR1\. Step 1 is saved"):
            train(*line, worker_class=Signalled)
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)


@pytest.mark.parametrize(
    "key",
    [
        "trainer.nnodes",
        "trainer.n_gpus_per_node",
        f"{ROLLOUT}.tensor_model_parallel_size",
        f"{ACTOR}.ulysses_sequence_parallel_size",
    ],
)
def test_more_than_one_device_is_refused(key):
    with pytest.raises(
        UserError, match=f"{re.escape(key)}=2 needs several devices.*trainer.launcher=ray"
    ):
        config_with("trainer.launcher=local", f"{key}=2")


def test_rays_settings_are_said_to_have_no_effect():
    line = ["trainer={launcher:local,stall_timeout_s:5}", "+ray_kwargs.ray_init.num_cpus=2"]
    assert list(setting_notes(config_with(*line))) == [
        "trainer.stall_timeout_s, ray_kwargs.ray_init.num_cpus have no effect without "
        "trainer.launcher=ray."
    ]
