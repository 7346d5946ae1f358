"""Whole runs that must learn."""

import pytest

from config.load import load_config
from tests.support.launches import (
    ACTOR,
    GAP,
    RAY,
    ROLLOUT,
    assert_reward_rises,
    letter_task,
    needs_vllm,
    read_metrics,
    series,
)
from tests.support.strict import StrictWorker
from trainer.run.launch import launch

PPO = ["algorithm.adv_estimator=gae", "critic.optim.lr=1e-3"]
# The function gets 4 trial calls, and then 56 a step.
REWARD_THAT_LEVELS_OFF = """
calls = iter(range(999))

def compute_score(solution_str):
    return min(next(calls), 59)
"""


def test_ppo_learns_on_a_strict_engine_through_warm_up_validation_and_a_skipped_update(
    tmp_path, tiny_model
):
    offload = [f"{ACTOR}.fsdp_config.param_offload=true", "critic.fsdp.optimizer_offload=true"]
    options = [
        "trainer.critic_warmup=3",
        "trainer.test_freq=2",
        "trainer.total_training_steps=19",
        f"{ACTOR}.use_kl_loss=true",
    ]
    launch(
        load_config([*letter_task(tmp_path, tiny_model()), *PPO, *offload, *options]), StrictWorker
    )
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert len(series(metrics, GAP)) == len(series(metrics, "critic/vf_loss")) == 19
    assert max(series(metrics, GAP)) < 1e-3
    assert series(metrics, "actor/skipped_updates") == [0, 1] + [0] * 15
    validated = [step for step, data in metrics.items() if "val-core/letters/acc/mean@1" in data]
    assert validated == [*range(0, 19, 2), 19]
    assert metrics[3]["actor/kl_loss"] == pytest.approx(0, abs=1e-8)
    assert metrics[19]["actor/kl_loss"] > 0.1


@pytest.mark.slow
@needs_vllm
def test_ppo_learns_on_vllm_with_the_kl_in_the_reward(tmp_path, tiny_model):
    options = [f"{ROLLOUT}.name=auto", "algorithm.use_kl_in_reward=true", "trainer.precision=bf16"]
    launch(load_config([*letter_task(tmp_path, tiny_model("qwen2")), *PPO, *options]))
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert max(series(metrics, GAP)) < 0.1
    assert metrics[1]["actor/reward_kl_penalty"] == pytest.approx(0, abs=1e-3)
    assert metrics[16]["critic/rewards/mean"] < metrics[16]["critic/score/mean"]
    assert "vllm" in (tmp_path / "run" / "logs" / "rank_0.log").read_text()


def test_grpo_learns_on_the_builtin_engine_and_the_same_on_any_number_of_workers(
    ray_cluster, tmp_path, tiny_model
):
    runs = []
    for workers, steps in ((1, 16), (3, 3)):
        (folder := tmp_path / str(workers)).mkdir()
        options = [f"trainer.n_gpus_per_node={workers}", f"trainer.total_training_steps={steps}"]
        options += [RAY] if workers > 1 else []
        launch(load_config([*letter_task(folder, tiny_model()), *options]))
        runs.append(read_metrics(folder))
    assert_reward_rises(runs[0])
    for name in ("val-core/letters/acc/mean@1", "critic/score/mean", "actor/grad_norm"):
        assert series(runs[1], name) == pytest.approx(series(runs[0], name)[:3], rel=1e-3)


def test_a_step_without_signal_measures_the_gap_before_momentum_moves_the_weights(
    tmp_path, tiny_model
):
    options = ["trainer.total_training_steps=2", "trainer.val_before_train=false"]
    launch(load_config([*letter_task(tmp_path, tiny_model(), REWARD_THAT_LEVELS_OFF), *options]))
    metrics = read_metrics(tmp_path)
    assert series(metrics, "actor/skipped_rows_ratio") == [0, 1]
    assert max(series(metrics, GAP)) < 1e-5
