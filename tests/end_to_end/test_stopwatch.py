"""The comparison's plugin wraps internal functions, so a change to one of those can break it."""

import pytest

from benchmarks.phase_table import TIMERS
from benchmarks.sides import ENVIRONMENT
from tests.support.launches import ROOT, letter_task, needs_vllm, read_metrics, run_command


@pytest.mark.slow
@needs_vllm
def test_it_times_the_phases_of_a_step(tmp_path, tiny_model):
    done = run_command(
        "main_ppo",
        *letter_task(tmp_path, tiny_model()),
        "actor_rollout_ref.rollout.name=vllm",
        "trainer.total_training_steps=2",
        f"trainer.plugins={ROOT}/benchmarks/stopwatch.py",
        env=ENVIRONMENT,
    )
    assert done.returncode == 0, done.stderr
    step = read_metrics(tmp_path)[2]
    seconds = [step[f"timing_s/{timer}"] for timer in TIMERS.values()]
    assert min(seconds) > 0 and sum(seconds) < step["timing_s/step"]
