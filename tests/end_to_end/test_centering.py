"""Whole runs with score centering, whose episodes must bring the engine's likeliest tokens."""

import numpy as np
import pytest
import torch

from config.errors import UserError
from tests.support import naive
from tests.support.kept_sets import recorded_mask, within
from tests.support.launches import (
    ACTOR,
    MODEL,
    ROLLOUT,
    read_lines,
    read_metrics,
    resumed_copy,
    series,
    train,
)
from tests.support.models import stock_model
from tests.support.tasks import COLOCATED, SEPARATE, STALENESS, uneven_task, waiting_agent
from trainer.storage.episode_files import SavedStep

pytestmark = pytest.mark.slow
LOSS_MODE = f"{ACTOR}.policy_loss.loss_mode"
TEMPERATURE = 0.3
# The weights hardly move, so the starting model gives the log-probs of every token, however old.
FROZEN = [
    f"{LOSS_MODE}=score_centering",
    f"{ROLLOUT}={{temperature:{TEMPERATURE},top_p:0.9}}",
    f"{ACTOR}={{optim:{{lr:1e-9}},ppo_mini_batch_size:2}}",
    "data={train_batch_size:4,val_files:null}",
    "trainer={total_training_steps:3,save_freq:1,save_episodes:[1,2,3]}",
]
COMBINATIONS = {
    "partial": [f"{ROLLOUT}.partial.enable=true"],
    "ppo": [
        "algorithm={adv_estimator:gae,use_kl_in_reward:true}",
        f"{ACTOR}={{ppo_epochs:2,entropy_coeff:0.01,use_kl_loss:true}}",
    ],
    "lora": [*COLOCATED, f"{MODEL}.lora_rank=4"],
    "agent": COLOCATED,
    "environments": [
        *COLOCATED,
        "environments.plain.weight=1",
        "environments.warm.actor_rollout_ref.rollout.temperature=0.6",
    ],
    "teacher": ["distillation.enabled=true"],
    "separate": SEPARATE,
    "vllm": [*COLOCATED, f"{ROLLOUT}.name=vllm", "trainer.launcher=ray"],
}


def assert_top_is_the_models(run, model, has_tools=False):
    files = [*run.glob("episodes/*.npz")]
    assert files
    for file in files:
        batch = SavedStep.read(file).episodes
        assert batch.sampler_top_ids.shape == (len(batch.mask), 8)
        assert np.isneginf(batch.sampler_top_log_probs[~batch.mask]).all()
        # A padded row stands for one context only.
        batch = batch.take([len(own) == 1 and own[0].sees_prompt for own in batch.branches()])
        assert batch.mask.all() != has_tools
        temperatures = TEMPERATURE if batch.temperatures is None else batch.temperatures
        logits = naive.logits(model, batch).detach() / torch.tensor(temperatures).view(-1, 1, 1)
        expected = within(logits.float(), batch, recorded_mask(batch))[
            naive.padded(batch, batch.mask)
        ]
        ids, found = batch.sampler_top_ids[batch.mask], batch.sampler_top_log_probs[batch.mask]
        np.testing.assert_allclose(found, expected.topk(8).values, atol=2e-3)
        at_ids = expected.gather(-1, torch.tensor(ids).long()).numpy()
        np.testing.assert_allclose(found[found > -np.inf], at_ids[found > -np.inf], atol=2e-3)


@pytest.mark.parametrize("name", COMBINATIONS)
def test_every_sampled_token_has_the_engines_likeliest(request, tmp_path, tiny_model, name):
    line = [*uneven_task(tmp_path, tiny_model()), *FROZEN, *COMBINATIONS[name]]
    if name == "agent":
        line += waiting_agent(tmp_path)
    if name == "teacher":
        line.append(f"distillation.teacher_models.own.model_path={tiny_model('qwen2')}")
    if name in ("separate", "vllm"):
        request.getfixturevalue("ray_cluster")
    train(*line)
    runs = [read_metrics(tmp_path)]
    if name in ("partial", "agent", "environments"):
        runs.append(resumed_copy(line, tmp_path, 1))
    folders = [*tmp_path.glob("**/episodes")]
    assert len(folders) == len(runs)
    for folder in folders:
        assert_top_is_the_models(folder.parent, stock_model(tiny_model()), name == "agent")
    for metrics in runs:
        assert min(series(metrics, "actor/grad_norm")) > 0
        assert max(series(metrics, "actor/pg_clipfrac")) == 0
        assert min(series(metrics, "actor/sampler_top_mass")) > 0.1
        if any("async" in option for option in line):
            assert max(series(metrics, STALENESS)) >= 1


def test_a_replay_repeats_the_step_and_a_resume_may_change_the_loss(tmp_path, tiny_model):
    line = [*uneven_task(tmp_path, tiny_model()), *FROZEN, *COLOCATED]
    train(*line)
    train(*line, f"trainer.replay_episodes={tmp_path}/run/episodes/step_1.npz")
    [replayed] = read_lines(tmp_path / "run/replay/metrics.jsonl")
    first = series(read_metrics(tmp_path), "actor/grad_norm")[0]
    assert replayed["data"]["actor/grad_norm"] == pytest.approx(first, rel=1e-4)

    changes = f"{LOSS_MODE}=vanilla", f"{ACTOR}.policy_loss.centering_top_k=8"
    for steps, change in enumerate(changes, 4):
        train(*line, change, f"trainer={{total_training_steps:{steps},save_episodes:[{steps}]}}")
    file = tmp_path / "run/episodes/step_4.npz"
    with pytest.raises(UserError, match="none of the engine's likeliest tokens"):
        train(*line, f"trainer.replay_episodes={file}")
    file.unlink()
    assert_top_is_the_models(tmp_path / "run", stock_model(tiny_model()))
