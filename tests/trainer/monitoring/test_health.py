import numpy as np
import pytest

from config.errors import StopError
from rollout.batch import Batch
from tests.support.launches import ROLLOUT, config_with
from trainer.console.headlines import compact_line
from trainer.monitoring.health import GAP, HealthMonitor
from trainer.monitoring.meter import Meter

HEALTHY = {"response_length/clip_ratio": 0.1, GAP: 0.03, "actor/skipped_updates": 0}
HEALTHY |= {
    "reward/episodes": 200,
    "reward/policy_failures": 10,
    "source/a/b/groups": 2,
    "source/a/b/no_signal_ratio": 0.5,
}


@pytest.mark.parametrize(
    ("scores", "changes", "warning"),
    [
        ([0, 1, 0, 0], {}, None),
        ([0, np.nan, 1, 1], {}, "any reward signal"),
        ([0, 1, 0, 0], {"response_length/clip_ratio": 0.8}, "cut at the length limit"),
        ([0, 1, 0, 0], {GAP: 0.2}, "grown from 0.03 to 0.2"),
        ([0, 1, 0, 0], {"actor/skipped_updates": 1}, "actor skipped an update"),
        ([0, 1, 0, 0], {"reward/policy_failures": 40}, "has risen from 5.0% to"),
        ([0, 1, 0, 0], {"reward/policy_failures": 14}, None),
        ([0, 1, 0, 0], {"reward/infrastructure_failures": 12}, "left out of training"),
        (
            [0, 1, 0, 0],
            {"source/a/b/no_signal_ratio": 1},
            "source a/b has had no reward signal in its last 16 groups",
        ),
        (
            [0, 1, 0, 0],
            {"response_length/clip_ratio": 1, "agent/replies_cut_by_max_tokens": 4},
            "Raise the max_tokens that the agent asks for",
        ),
    ],
)
def test_a_lasting_symptom_gets_one_warning(messages, scores, changes, warning):
    health = HealthMonitor(config_with(f"{ROLLOUT}.n=2"))
    batch = Batch.of_rows([([p], [1]) for p in (1, 1, 2, 2)])
    for step in range(20):
        has_symptom = step >= 5
        episodes = batch.with_columns(
            scores=np.array(scores if has_symptom else [0, 1, 0, 0], dtype=float)
        )
        health.observe(episodes, Meter(HEALTHY | (changes if has_symptom else {})))
    assert [warning in line for line in messages.messages] == ([True] if warning else [])


def test_a_run_in_which_every_episode_keeps_failing_stops():
    health = HealthMonitor(config_with())
    batch = Batch.of_rows([([1], [1])]).with_columns(scores=np.zeros(1))
    for failures in (200, 200, 200, 200, 199, 200, 200, 200, 200, 200):
        health.require_learning(is_last_step=False)
        health.observe(batch, Meter(HEALTHY | {"reward/failures": failures}))
    with pytest.raises(StopError, match="Each of the last 1,000 episodes has failed"):
        health.require_learning(is_last_step=False)


def test_the_steps_line_has_the_failures_by_kind():
    assert "failures" not in compact_line(1, {"reward/policy_failures": 0})
    line = compact_line(1, {"reward/policy_failures": 3, "reward/infrastructure_failures": 1})
    assert "failures: 3 policy, 1 infrastructure" in line
