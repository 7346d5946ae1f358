"""Whole runs with the settings of large ones."""

import pytest

from tests.support.launches import (
    ACTOR,
    RAY,
    ROLLOUT,
    assert_reward_rises,
    letter_task,
    read_metrics,
    resumed_copy,
    series,
    train,
)
from tests.support.models import stopping_often

PARTIAL = [f"{ROLLOUT}.partial.enable=true", "data.max_response_length=16", f"{ROLLOUT}.n=4"]


def test_partial_rollouts_learn_and_resume_with_their_backlog(tmp_path, tiny_model):
    line = [
        *letter_task(tmp_path, stopping_often(tmp_path, tiny_model())),
        *PARTIAL,
        "trainer.save_freq=13",
    ]
    train(*line)
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert series(metrics, "partial/groups_put_off") == [4] * 15 + [0]
    assert 1 <= max(series(metrics, "partial/max_staleness")) <= 2
    assert max(series(metrics, "rollout_corr/rollout_is_max")) > 1.01, "older tokens are weighted"
    resumed = resumed_copy(line, tmp_path, 13)
    assert series(resumed, "actor/grad_norm") == series(metrics, "actor/grad_norm")[12:]


@pytest.mark.slow
def test_everything_at_once_on_four_workers_and_resumed_on_two(ray_cluster, tmp_path, tiny_model):
    line = [
        *letter_task(tmp_path, stopping_often(tmp_path, tiny_model())),
        *PARTIAL,
        f"{ROLLOUT}.dynamic_dispatch=true",
        f"{ACTOR}.ulysses_sequence_parallel_size=2",
        f"{ACTOR}.fsdp_config={{fsdp_size:2,offload_policy:true}}",
    ]
    train(*line, "trainer={launcher:ray,n_gpus_per_node:4,total_training_steps:8}")
    train(*line, RAY, "trainer.n_gpus_per_node=2", f"{ACTOR}.fsdp_config.model_dtype=bf16")
    assert_reward_rises(read_metrics(tmp_path))
