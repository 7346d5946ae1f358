"""Whole runs with the options that verl's users bring."""

import gzip
import json

import pytest

from config.errors import StopError
from tests.support.launches import (
    ACTOR,
    ROLLOUT,
    assert_reward_rises,
    letter_task,
    read_lines,
    read_metrics,
    series,
    train,
)
from tests.support.models import stock_model

CORRECTION = "algorithm.rollout_correction"
DAPO_REWARD = """
import numpy
def compute_score(solution_str, extra_info):
    if set("~^|@%") & set(solution_str):
        raise ValueError("a sign")
    is_hopeless = extra_info["index"] % 3 == 1
    letters = 0 if is_hopeless else sum(c.isascii() and c.isalpha() for c in solution_str)
    extras = {"letters": numpy.int64(letters), "pred": str(letters)}
    return {"score": letters / 6, "acc": letters > 2, **extras}
"""
# After four trial calls, it is down for step 2's first try and its 8 controls, and from step 4 on.
FAILING_JUDGE = """
calls = iter(range(-4, 9999))

def compute_score(solution_str):
    call = next(calls)
    assert call < 56 or 120 <= call < 232, "down"
    return sum(c.isascii() and c.isalpha() for c in solution_str) / 6
"""
PLUGIN = """
import numpy as np
from trainer.plugins import Logger, register_estimator, register_logger, register_policy_loss

@register_estimator("against_greedy", needs_greedy_baseline=True)
def against_greedy(batch, config):
    advantages = batch.spread(np.sign(batch.scores - batch.baselines))
    return advantages, advantages

@register_policy_loss("doubled")
def doubled(inputs, config):
    return -2 * inputs.advantages * inputs.log_probs, {"seven": inputs.log_probs * 0 + 7}

@register_logger("steps")
class Steps(Logger):
    def __init__(self, settings, folder):
        self.file = folder / "steps"

    def log(self, step, metrics):
        self.file.write_text(str(step))
"""


def test_dapo_with_correction_dumps_and_sampled_validation(
    ray_cluster, tmp_path, tiny_model, messages
):
    options = [
        "algorithm.filter_groups.enable=true",
        "algorithm.filter_groups.metric=score",
        "reward_model.reward_manager=dapo",
        "+reward_model.reward_kwargs.overlong_buffer_cfg={enable:true,log:true}",
        "+reward_model.reward_kwargs.overlong_buffer_cfg={len:2,penalty_factor:0.25}",
        f"{CORRECTION}={{rollout_is:token,rollout_is_batch_normalize:true}}",
        f"{CORRECTION}={{rollout_rs:token_k1,rollout_rs_threshold:2}}",
        f"{ACTOR}={{ppo_mini_batch_size:4,ppo_epochs:2,shuffle:true}}",
        f"{ACTOR}.policy_loss.loss_mode=gspo",
        f"{ROLLOUT}.val_kwargs={{n:4,temperature:1}}",
        "trainer={test_freq:99,save_freq:2,max_actor_ckpt_to_keep:2,total_epochs:4}",
        "trainer={launcher:ray,n_gpus_per_node:2}",
        f"trainer.rollout_data_dir={tmp_path}/rollouts",
        f"trainer.validation_data_dir={tmp_path}/validation",
    ]
    train(*letter_task(tmp_path, tiny_model(), DAPO_REWARD), *options)
    metrics = read_metrics(tmp_path)
    last = max(metrics)
    assert 4 < last < 12, "refilling uses the epochs up sooner"
    assert_reward_rises(metrics)
    assert max(series(metrics, "train/num_gen_batches")) > 1
    assert sum(series(metrics, "reward/failures")) > 0
    assert sum("ValueError: a sign" in line for line in messages.messages) == 1
    assert series(metrics, "rollout_corr/rollout_is_mean") == pytest.approx([1] * last, abs=1e-3)
    assert "val-core/letters/acc/maj@4/mean" in metrics[last]
    assert "val-aux/letters/letters/best@2/mean" in metrics[last]
    assert len(list(tmp_path.glob("run/global_step_*"))) == 2
    assert (tmp_path / "run" / f"global_step_{last}").is_dir()

    rows = read_lines(tmp_path / "rollouts" / "1.jsonl")
    scored = [row for row in rows if "failure" not in row]
    assert len(rows) == 56
    assert len(rows) - len(scored) == sum(bool(set("~^|@%") & set(row["output"])) for row in rows)
    hopeless = {row["group"] for row in rows if int(row["input"].split()[1].rstrip("!")) % 3 == 1}
    assert hopeless <= {row["group"] for row in rows if "failure" in row}
    assert {row["gts"] for row in rows} == {"1"}
    rewards = [row["score"] + row["overlong_reward"] for row in scored]
    losses = [row["score"] for row in rows if "failure" in row]
    assert max(losses) <= min(rewards)
    assert metrics[1]["critic/score/mean"] == pytest.approx(sum(rewards + losses) / len(rows))
    letters = sum(row["letters"] for row in scored)
    assert metrics[1]["reward/letters/mean"] == pytest.approx(letters / len(rows))
    for step in (0, last):
        assert len(read_lines(tmp_path / f"validation/{step}.jsonl")) == 12


def test_a_users_estimator_loss_and_logger_with_a_trace(tmp_path, tiny_model):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    names = [
        "algorithm.adv_estimator=against_greedy",
        f"{ACTOR}.policy_loss.loss_mode=doubled",
        "trainer.logger=steps",
    ]
    options = [
        f"trainer.plugins={tmp_path}/plugin.py",
        "trainer.total_training_steps=2",
        "trainer.profile_steps=[2]",
    ]
    train(*letter_task(tmp_path, tiny_model()), *names, *options)
    metrics = read_metrics(tmp_path)[2]
    assert (metrics["actor/seven"], metrics["critic/advantages/max"]) == (pytest.approx(7), 1)
    assert metrics["timing_s/gen_max"] > 0
    assert (tmp_path / "run" / "steps").read_text() == "2"
    [trace] = (tmp_path / "run" / "profile").iterdir()
    events = {
        event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert (trace.name, "_ChunkedHeadBackward" in events) == ("step_2_rank_0.json.gz", True)


def test_a_judge_that_goes_down_is_retried_and_then_the_run_saves_and_stops(
    tmp_path, tiny_model, messages
):
    options = [
        "reward.retry_wait_s=0.01",
        "trainer.val_before_train=false",
        f"{CORRECTION}.bypass_mode=true",
    ]
    with pytest.raises(
        StopError, match=r"(?s)56 of 56 episodes.*AssertionError: down.*global_step_3"
    ):
        train(
            *letter_task(tmp_path, tiny_model(), FAILING_JUDGE),
            *options,
            f"{ACTOR}.ppo_mini_batch_size=3",
        )
    assert series(read_metrics(tmp_path), "reward/failures") == [0, 0, 0]
    waits = [line.split()[-2] for line in messages.messages if "again" in line]
    assert waits == ["0.01", "0.01", "0.04", "0.16"]

    trained = tmp_path / "run" / "global_step_3" / "actor" / "huggingface"
    assert not stock_model(trained).lm_head.weight.equal(stock_model(tiny_model()).lm_head.weight)
    (again := tmp_path / "again").mkdir()
    train(*letter_task(again, trained), "trainer.val_only=true", "data.train_files=null")
    [(step, validation)] = read_metrics(again).items()
    assert step == 0 and "val-core/letters/acc/mean@1" in validation


def test_dynamic_sampling_stops_when_no_group_has_signal(tmp_path, tiny_model):
    task = letter_task(tmp_path, tiny_model(), "def compute_score(): return 0")
    with pytest.raises(StopError, match=r"no group has any signal\. In each of 28 prompts"):
        train(*task, "algorithm.filter_groups.enable=true")
