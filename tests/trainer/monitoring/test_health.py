import numpy as np
import pytest

from rollout.batch import Batch
from tests.support.launches import ROLLOUT, config_with
from trainer.monitoring.health import GAP, HealthMonitor
from trainer.monitoring.meter import Meter

HEALTHY = {"response_length/clip_ratio": 0.1, GAP: 0.03, "actor/skipped_updates": 0}


@pytest.mark.parametrize(
    ("scores", "changes", "warning"),
    [
        ([0, 1, 0, 0], {}, None),
        ([0, np.nan, 1, 1], {}, "any reward signal"),
        ([0, 1, 0, 0], {"response_length/clip_ratio": 0.8}, "cut at the length limit"),
        ([0, 1, 0, 0], {GAP: 0.2}, "grown from 0.03 to 0.2"),
        ([0, 1, 0, 0], {"actor/skipped_updates": 1}, "actor skipped an update"),
    ],
)
def test_a_lasting_symptom_gets_one_warning(messages, scores, changes, warning):
    health, batch = HealthMonitor(config_with(f"{ROLLOUT}.n=2")), Batch.of_rows([([p], [1]) for p in (1, 1, 2, 2)])
    for step in range(20):
        has_symptom = step >= 5
        episodes = batch.with_columns(scores=np.array(scores if has_symptom else [0, 1, 0, 0], dtype=float))
        health.observe(episodes, Meter(HEALTHY | (changes if has_symptom else {})))
    assert [warning in line for line in messages.messages] == ([True] if warning else [])
