"""The losses for stale samples and GDPO, against their formulas written out token by token."""

import math

import numpy as np
import pytest
import torch

from config.errors import StopError, UserError
from config.schema import AlgorithmConfig
from rollout.batch import Batch, objects
from tests.support import naive
from tests.support.launches import ACTOR, REQUIRED, config_with, job_of
from tests.support.models import stock_model
from tests.support.workers import local_workers
from trainer.algorithms.advantages import add_advantages
from workers.losses.aggregation import Totals
from workers.losses.covariance import random_within_bounds
from workers.losses.objectives import actor_loss

LOW, HIGH, CAP, COEFFICIENT = 0.05, 0.15, 2.0, 0.3
SETTINGS = [
    f"{ACTOR}={{clip_ratio_low:{LOW},clip_ratio_high:{HIGH},clip_ratio_c:{CAP}}}",
    f"{ACTOR}.policy_loss={{ppo_kl_coef:{COEFFICIENT},kl_cov_ratio:0.1,clip_cov_ratio:0.1,clip_cov_lb:0,clip_cov_ub:9}}",
]


def dppo(p, old, advantage, divergence):
    bound = HIGH if advantage > 0 else LOW
    if divergence > bound and (p > old) == (advantage > 0):
        return 0, 0
    weight = -advantage * min(p / old, CAP)
    return weight * math.log(p), weight


def clip_cov(p, old, advantage, is_selected):
    ratio, clipped = p / old, min(max(p / old, 1 - LOW), 1 + HIGH)
    if is_selected:
        return 0, 0
    return (
        (-advantage * clipped, 0)
        if -advantage * clipped > -advantage * ratio
        else (-advantage * ratio,) * 2
    )


def kl_cov(p, old, advantage, is_selected):
    penalty = COEFFICIENT * is_selected
    return -advantage * p / old + penalty * abs(
        math.log(p / old)
    ), -advantage * p / old + penalty * np.sign(p - old)


# Each gives a token's loss, and its derivative by the log-prob.
FORMULAS = {
    "dppo_tv": lambda p, old, advantage, _: dppo(p, old, advantage, abs(p - old)),
    "dppo_kl": lambda p, old, advantage, _: dppo(
        p, old, advantage, old * math.log(old / p) + (1 - old) * math.log((1 - old) / (1 - p))
    ),
    "clip_cov": clip_cov,
    "kl_cov": kl_cov,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_loss_and_its_gradient(name):
    random, count = np.random.default_rng(0), 400
    (p, old), advantages = random.uniform(0.01, 0.99, (2, count)), random.normal(size=count)
    selected, weights = random.random(count) < 0.3, random.uniform(0.5, 2, count)
    batch = Batch.of_rows([([0], [0] * count)]).with_columns(
        advantages=advantages,
        old_log_probs=np.log(old),
        selected=selected,
        importance_weights=weights,
    )
    config = config_with(f"{ACTOR}.policy_loss.loss_mode={name}", *SETTINGS)
    log_probs = torch.tensor(np.log(p), requires_grad=True)
    totals = Totals(count, 1)
    outputs = {"log_probs": log_probs}
    loss = actor_loss(outputs, batch, totals, config.actor, config.correction).value
    losses, gradients = (
        np.array(list(map(FORMULAS[name], p, old, advantages, selected))).T * weights / count
    )
    assert loss.item() == pytest.approx(losses.sum())
    assert torch.autograd.grad(loss, log_probs)[0].numpy() == pytest.approx(gradients)
    assert name == "kl_cov" or 0.1 < np.mean(gradients == 0) < 0.9


def test_clip_cov_chooses_its_share_at_random_from_within_the_bounds():
    advantages, log_probs = np.random.default_rng(0).normal(size=(2, 1000))
    covariance = (advantages - advantages.mean()) * (log_probs - log_probs.mean())
    config = config_with(f"{ACTOR}.policy_loss={{clip_cov_ratio:0.02,clip_cov_ub:2}}").actor
    first, second = (
        random_within_bounds(advantages, log_probs, config, np.random.default_rng(n))
        for n in (1, 2)
    )
    assert len({*first}) == 20
    assert {*first} != {*second}
    assert ((covariance[first] > 1) & (covariance[first] < 2)).all()


@pytest.mark.parametrize("name", ["kl_cov", "clip_cov"])
def test_the_chosen_tokens_do_not_depend_on_the_micro_batches(tiny_model, name):
    batch, random, norms = naive.random_batch(), np.random.default_rng(0), []
    model, mask = stock_model(tiny_model()), naive.padded(batch, batch.mask)
    log_probs = naive.log_probs_and_entropy(model, batch)[0]
    flat = np.concatenate(
        [row[:length] for row, length in zip(log_probs.detach(), batch.lengths, strict=True)]
    )
    advantages, noise = random.normal(size=(2, len(flat))).astype(np.float32)
    batch = batch.with_columns(advantages=advantages, old_log_probs=flat + noise / 10)
    for budget in (1, 4096):
        options = [
            f"{ACTOR}.policy_loss.loss_mode={name}",
            *SETTINGS,
            f"{ACTOR}.ppo_max_token_len_per_gpu={budget}",
        ]
        with local_workers(tiny_model(), *options) as workers:
            norms.append(workers.update_actor(batch, lr=0)["actor/grad_norm"])
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    if name == "kl_cov":
        advantage, old = (
            naive.padded(batch, column)[mask] for column in (advantages, batch.old_log_probs)
        )
        covariance = (advantage - advantage.mean()) * (old - old.mean())
        log_ratio = log_probs[mask] - old
        penalty = COEFFICIENT * log_ratio[covariance.topk(int(0.1 * len(old))).indices].abs().sum()
        gradients = naive.gradients(
            model, (penalty - (advantage * log_ratio.exp()).sum()) / len(old)
        )
        assert norms[0] == pytest.approx(
            math.hypot(*(part.norm() for part in gradients.values())), rel=1e-4
        )


def gdpo(extras, **settings):
    batch = Batch.of_rows([([0], [0]), ([0], [0] * 2), ([0], [0]), ([1], [0] * 3), ([1], [0])])
    columns = {name: objects(values) for name, values in extras.items()}
    config = AlgorithmConfig(adv_estimator="gdpo", gdpo_reward_keys=["acc", "format"], **settings)
    scored = batch.with_columns(extras=columns, rewards=np.zeros(8))
    return add_advantages(scored, config, 3).advantages


def test_gdpo_normalises_each_reward_by_itself():
    def standardised(*rewards):
        return (np.array(rewards) - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-6)

    rows = [
        *(2 * standardised(1, 0, 0) + standardised(0, 100, 50)),
        *(2 * standardised(1, 1) + standardised(3, 4)),
    ]
    tokens = np.repeat(rows, [1, 2, 1, 3, 1])
    found = gdpo(
        {"acc": [True, 0, 0, 1, 1], "format": [0, 100, 50, 3, 4]}, gdpo_reward_weights=[2, 1]
    )
    assert found == pytest.approx((tokens - tokens.mean()) / tokens.std(ddof=1))


def test_gdpo_names_a_reward_that_is_missing():
    with pytest.raises(StopError, match=r"1 of 5 responses have no number for format.*acc, format"):
        gdpo({"acc": [0] * 5, "format": [1, None, 1, 1, 1]})
    with pytest.raises(UserError, match=r"gdpo needs algorithm\.gdpo_reward_keys"):
        job_of(*REQUIRED, "algorithm.adv_estimator=gdpo")
    with pytest.raises(UserError, match=r"1 weight\(s\) for 2 key"):
        job_of(
            *REQUIRED,
            "algorithm={adv_estimator:gdpo,gdpo_reward_keys:[a,b],gdpo_reward_weights:[1]}",
        )
