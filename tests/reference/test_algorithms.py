"""Each runner takes a case's params and padded inputs, and returns its outputs by name."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from config import schema
from config.schema.reward import OverlongConfig, RewardManagerConfig
from config.schema.training import PolicyLossConfig
from rollout.batch import Batch, objects
from rollout.chat.conversation import Trace
from trainer.algorithms.advantages import add_advantages
from trainer.algorithms.correction import apply_rollout_correction
from trainer.algorithms.kl_penalty import TokenRewards
from trainer.data.examples import Example
from trainer.episodes.failed_episodes import FailedEpisodes
from trainer.episodes.scoring import Rewards
from trainer.monitoring.meter import Meter
from workers.losses.aggregation import Rows, Totals, aggregate
from workers.losses.kl import kl_estimate
from workers.losses.objectives import actor_loss, critic_loss
from workers.models.distillation_head import divergence, sampled_token_loss, top_k_divergence

pytestmark = pytest.mark.reference
CASES = json.loads(Path(__file__).with_name("algorithms.json").read_text())
COLUMNS = {
    "token_level_rewards": "rewards",
    "values": "values",
    "returns": "returns",
    "advantages": "advantages",
    "reward_baselines": "baselines",
    "old_log_prob": "old_log_probs",
    "old_log_probs": "old_log_probs",
    "ref_log_prob": "ref_log_probs",
    "rollout_log_prob": "sampler_log_probs",
    "rollout_is_weights": "importance_weights",
}


def batch_of(inputs):
    mask = np.array(inputs["response_mask"], dtype=bool)
    names = inputs.get("index", range(len(mask)))
    batch = Batch.of_rows([([list(names).index(name)], [0] * mask.shape[1]) for name in names])
    columns = {
        COLUMNS[name]: np.array(inputs[name], dtype=float).ravel()
        for name in inputs
        if name in COLUMNS
    }
    return batch.with_columns(mask=mask.ravel(), **columns)


def totals_of(batch):
    return Totals(int(batch.mask.sum()), int(batch.trainable.sum()))


def variable(values):
    return torch.tensor(values, dtype=torch.float64).ravel().requires_grad_()


def outputs_of(objective, batch, name, tensor):
    means = {metric: total / batch.mask.sum() for metric, total in objective.token_sums.items()}
    return {
        "pg_clipfrac_lower": 0,
        **means,
        "loss": objective.value,
        name: torch.autograd.grad(objective.value, tensor)[0],
    }


def advantage(params, inputs, name):
    batch = add_advantages(batch_of(inputs), schema.AlgorithmConfig(adv_estimator=name, **params))
    return {"advantages": batch.advantages, "returns": batch.returns}


def policy_loss(params, inputs, name):
    batch, log_probs = batch_of(inputs), variable(inputs["log_prob"])
    config = schema.ActorConfig(policy_loss=PolicyLossConfig(name), **params)
    # verl's geo_mean counts rows without a trained token, which never reach Tandem's update.
    totals = Totals(int(batch.mask.sum()), len(batch)) if name == "geo_mean" else totals_of(batch)
    objective = actor_loss(
        {"log_probs": log_probs}, batch, totals, config, schema.RolloutCorrectionConfig()
    )
    return outputs_of(objective, batch, "grad_log_prob", log_probs)


def sdpo_loss(params, inputs):
    rows = inputs.get("self_distillation_mask", [1] * len(inputs["response_mask"]))
    mask = np.array(inputs["response_mask"]) * np.array(rows)[:, None]
    batch = batch_of(inputs | {"response_mask": mask, "advantages": np.full(mask.shape, np.nan)})
    own = schema.DistillationConfig(
        alpha=params["alpha"],
        is_clip=params["is_clip"],
        distillation_add_tail=params.get("add_tail"),
    )
    kind, loss = {
        "sampled_token": (
            "",
            lambda student, teacher: sampled_token_loss(student[:, 0], teacher[:, 0]),
        ),
        "topk": ("topk_", lambda student, teacher: top_k_divergence(student, teacher, own)),
        "full": ("all_", lambda student, teacher: divergence(student, teacher, own.alpha)),
    }[params["variant"]]
    student, teacher = (
        variable(inputs[f"{who}_{kind}log_probs"]) for who in ("student", "teacher")
    )
    per_token = loss(student.view(len(batch.mask), -1), teacher.detach().view(len(batch.mask), -1))
    log_probs = variable(inputs.get("student_log_probs", np.zeros(len(batch.mask))))
    outputs = {"log_probs": log_probs, "divergence": per_token}
    config = schema.ActorConfig(
        policy_loss=PolicyLossConfig("sdpo"),
        self_distillation=own,
        loss_agg_mode=params["loss_agg_mode"],
    )
    objective = actor_loss(
        outputs, batch, totals_of(batch), config, schema.RolloutCorrectionConfig()
    )
    return outputs_of(objective, batch, f"grad_student_{kind}log_probs", student)


def value_loss(params, inputs):
    batch, values = batch_of(inputs), variable(inputs["vpreds"])
    objective = critic_loss(
        {"values": values}, batch, totals_of(batch), schema.CriticConfig(**params)
    )
    return outputs_of(objective, batch, "grad_vpreds", values)


def agg_loss(params, inputs):
    batch, losses = batch_of(inputs), variable(inputs["loss_mat"])
    own = totals_of(batch)
    totals = Totals(
        params.get("batch_num_tokens", own.tokens), params.get("global_batch_size", own.rows)
    )
    loss = params.get("dp_size", 1) * aggregate(
        losses, Rows(batch, losses.device), totals, params["loss_agg_mode"]
    )
    return {"loss": loss, "grad_loss_mat": torch.autograd.grad(loss, losses)[0]}


def kl_estimator(params, inputs):
    log_probs = variable(inputs["log_prob"])
    kl = kl_estimate(log_probs, variable(inputs["ref_log_prob"]), params["kl_penalty"])
    return {"kl": kl, "grad_log_prob": torch.autograd.grad(kl.sum(), log_probs)[0]}


def adaptive_kl_controller(params, inputs):
    control = schema.KlControlConfig(type="adaptive", **params)
    rewards = TokenRewards(schema.AlgorithmConfig(kl_ctrl=control))
    history = []
    for kl, sequences in zip(inputs["current_kl"], inputs["n_steps"], strict=True):
        rewards.adapt(kl, sequences)
        history.append(rewards.kl_coefficient)
    return {"kl_coef": history}


def kl_in_reward(params, inputs):
    numbers = {name: params[name] for name in ("kl_coef", "target_kl", "horizon") if name in params}
    control = schema.KlControlConfig(type=params["kl_ctrl"], **numbers)
    rewards = TokenRewards(schema.AlgorithmConfig(kl_penalty=params["kl_penalty"], kl_ctrl=control))
    meter = Meter()
    return {
        "token_level_rewards": rewards.penalise(
            np.ravel(inputs["token_level_scores"]), batch_of(inputs), meter
        ),
        "current_kl": meter["actor/reward_kl_penalty"],
        "next_kl_coef": rewards.kl_coefficient,
    }


def importance_weights(params, inputs):
    settings = schema.RolloutCorrectionConfig(**params)
    return {
        "weights": apply_rollout_correction(batch_of(inputs), settings, Meter()).importance_weights
    }


def overlong_penalty(params, inputs):
    buffer = OverlongConfig(True, params["buffer_len"], params["penalty_factor"], log=True)
    reward = schema.RewardConfig(
        RewardManagerConfig("dapo"), schema.RewardKwargsConfig(params["max_resp_len"], buffer)
    )
    batch = Batch.of_rows([([0], [0] * length) for length in inputs["response_length"]])
    batch = batch.with_columns(
        traces=objects([Trace(replies=1, reward=score) for score in inputs["score"]])
    )
    scored = Rewards(reward, mock.MagicMock(splits=0), None).add_scores(
        batch, {0: Example("", [], "", None, {})}, FailedEpisodes()
    )
    return {"penalty": scored.extras["overlong_reward"].astype(float), "reward": scored.scores}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["function"])
def test_case(case):
    runner, *name = case["function"].split(".")
    found = globals()[runner](case["params"], case["inputs"], *name)
    for output, values in case["outputs"].items():
        expected = np.ravel(values)
        got = np.ravel(found[output].detach() if torch.is_tensor(found[output]) else found[output])
        compared = (
            np.ravel(case["inputs"]["response_mask"]).astype(bool)
            if runner == "advantage"
            else slice(None)
        )
        # The overlong penalty was measured in float32.
        tolerance = 1e-6 if runner == "overlong_penalty" else 1e-7
        np.testing.assert_allclose(
            got[compared], expected[compared], rtol=tolerance, atol=1e-9, err_msg=output
        )
