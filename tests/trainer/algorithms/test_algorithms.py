"""What the reference values do not cover, against results worked by hand."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from config.schema import SETTINGS, AlgorithmConfig, RolloutCorrectionConfig
from rollout.batch import Batch, Finish, objects
from tests.support.launches import ACTOR, config_with
from trainer.algorithms.advantages import ESTIMATORS, add_advantages
from trainer.algorithms.correction import apply_rollout_correction
from trainer.algorithms.kl_penalty import TokenRewards
from trainer.evaluation.validation import validation_metrics
from trainer.monitoring.meter import Meter
from workers.losses.aggregation import Totals
from workers.losses.kl import kl_estimate
from workers.losses.objectives import actor_loss
from workers.losses.policy import POLICY_LOSSES

CORRECTION = "algorithm.rollout_correction"
AGGREGATIONS = SETTINGS[f"{ACTOR}.loss_agg_mode"].kind.__args__


def advantages(groups, group_size=1, finish=Finish.STOP, **settings):
    """Per row, for rows of two tokens."""
    batch = Batch.of_rows(
        [([number], [0, 0]) for number, scores in enumerate(groups) for _ in scores]
    )
    batch = batch.with_columns(
        scores=np.concatenate(groups).astype(float), finish=np.full(len(batch), finish)
    )
    config = AlgorithmConfig(**settings)
    return (
        add_advantages(TokenRewards(config).add_to(batch, Meter()), config, group_size)
        .advantages[::2]
        .tolist()
    )


@given(
    st.floats(-1e6, 1e6),
    st.integers(2, 17),
    st.sampled_from(["grpo", "grpo_passk", "rloo", "opo", "gpg"]),
)
def test_an_all_equal_group_gets_exactly_zero(score, size, estimator):
    assert advantages([[score] * size, [0, 1]], adv_estimator=estimator)[:size] == [0] * size


def test_gpg_scales_by_the_share_of_rewarded_rows():
    assert advantages([[1, 0], [0, 0]], adv_estimator="gpg") == [2, -2, 0, 0]


def test_a_response_whose_siblings_were_left_out_teaches_nothing():
    assert advantages([[5], [1, 0]], 2, adv_estimator="rloo") == [0, 1, -1]


def test_mask_truncated_samples_spares_those_that_scored():
    found = advantages(
        [[1, 0]], 2, Finish.LENGTH, adv_estimator="rloo", mask_truncated_samples=True
    )
    assert found == [1, 0]


def test_reinforce_plus_plus_carries_the_return_across_a_hole():
    batch = Batch.of_rows([([0], [0] * 4)]).with_columns(
        mask=np.array([1, 0, 1, 1], bool), rewards=np.eye(4)[3]
    )
    config = AlgorithmConfig(adv_estimator="reinforce_plus_plus", gamma=0.5)
    assert add_advantages(batch, config).returns.tolist() == [0.25, 0, 0.5, 1]


def two_rows(**columns):
    return Batch.of_rows([([0], [0, 0])] * 2).with_columns(
        **{name: np.array(v) for name, v in columns.items()}
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_an_empty_mask_gives_no_nan_in_advantages(estimator):
    batch = two_rows(
        mask=[False] * 4, rewards=[0, 1.0, 0, 0], values=[1.0] * 4, baselines=[0.0] * 2
    )
    assert not add_advantages(batch, AlgorithmConfig(adv_estimator=estimator)).advantages.any()


def loss_and_gradient(batch, log_probs, *overrides):
    config, log_probs = config_with(*overrides), torch.tensor(log_probs, requires_grad=True)
    totals = Totals(int(batch.mask.sum()), int(batch.trainable.sum()))
    outputs = {"log_probs": log_probs}
    loss = actor_loss(outputs, batch, totals, config.actor, config.correction).value
    return loss.item(), torch.autograd.grad(loss, log_probs)[0].tolist()


LOSSES_OF_ADVANTAGES = [name for name in POLICY_LOSSES if name not in ("sdpo", "score_centering")]


@pytest.mark.parametrize(
    ("loss", "mode"), list(zip(LOSSES_OF_ADVANTAGES, AGGREGATIONS * 2, strict=False))
)
def test_a_loss_is_zero_on_an_empty_mask_and_without_advantage(loss, mode):
    for mask, advantage in ((False, 1.0), (True, 0.0)):
        batch = two_rows(mask=[mask] * 4, advantages=[advantage] * 4, old_log_probs=[-2.0] * 4)
        found = loss_and_gradient(
            batch,
            [-1.0] * 4,
            f"{ACTOR}.policy_loss.loss_mode={loss}",
            f"{ACTOR}.loss_agg_mode={mode}",
        )
        assert found == (0, [0] * 4)


def test_sapo():
    batch = two_rows(advantages=[1.0, 1, -1, -1], old_log_probs=[-math.log(2)] * 4)
    loss, _ = loss_and_gradient(
        batch, [0.0] * 4, f"{ACTOR}.policy_loss.loss_mode=sapo", f"{ACTOR}.tau_neg=2"
    )
    assert loss == pytest.approx((-4 / (1 + math.exp(-1)) + 2 / (1 + math.exp(-2))) / 2)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (["rollout_is=token"], [1.1, 1.5, 2, 0.5]),
        (["rollout_is=sequence"], [1.65, 1.65, 1.5, 1.5]),
        (["bypass_mode=true", "rollout_is=token"], [1.1, 0, 0, 0.5]),
        (["bypass_mode=true", "rollout_is=token", "loss_type=reinforce"], [1.1, 1.5, 2, 0.5]),
    ],
)
def test_correction_inside_the_loss(settings, weights):
    batch = two_rows(
        advantages=[-4.0] * 4 if "sequence" in settings[0] else [4.0] * 4,
        sampler_log_probs=-np.log([1.1, 1.5, 3, 0.5]),
    )
    _, gradient = loss_and_gradient(
        batch, [0.0] * 4, *(f"{CORRECTION}.{setting}" for setting in settings)
    )
    assert np.abs(gradient) == pytest.approx(weights)


@pytest.mark.parametrize(
    ("rules", "bounds", "kept"),
    [
        ("token_k1", "0.5_1.5", [1, 0, 1, 1]),
        ("seq_sum_k1", "2", [0, 0, 1, 1]),
        ("seq_mean_k2", "0.3", [1, 1, 1, 1]),
        ("seq_max_k2", "0.3", [0, 0, 1, 1]),
        ("token_k3,seq_max_k2", "0.01,9", [1, 0, 0, 1]),
    ],
)
def test_rejection(rules, bounds, kept):
    batch = two_rows(old_log_probs=[0, 1, -0.2, 0.1], sampler_log_probs=[0.0] * 4)
    config = RolloutCorrectionConfig(rollout_rs=[rules], rollout_rs_threshold=[bounds])
    assert apply_rollout_correction(batch, config, meter := Meter()).mask.tolist() == kept
    assert meter["rollout_corr/rollout_rs_masked_fraction"] == 1 - np.mean(kept)


def test_a_plus_estimator_keeps_its_value_and_takes_the_gradient_of_k2():
    log_probs, ref = torch.tensor([-1.0, -9.0], requires_grad=True), torch.tensor([-2.0, -1.0])
    kl = kl_estimate(log_probs, ref, "k3+")
    assert kl.tolist() == pytest.approx([math.exp(-1), 10])
    assert torch.autograd.grad(kl.sum(), log_probs)[0].tolist() == [1, -8]


def test_validation_statistics_follow_the_binomial():
    batch = Batch.of_rows([([prompt], [0]) for prompt in range(2) for _ in range(3)])
    extras = {
        "acc": [True, False, False, None, None, None],
        "pred": ["7", "8", "8", None, None, None],
    }
    batch = batch.with_columns(
        scores=np.array([1, 0, 0, 2, np.nan, 2]), extras={k: objects(v) for k, v in extras.items()}
    )
    metrics = validation_metrics(batch, ["a", "b"], 3, np.arange(6) == 0, {})
    expected = {
        "val-core/a/acc/mean@3": 1 / 3,
        "val-core/a/acc/best@3/mean": 1 - 8 / 27,
        "val-core/a/acc/maj@3/mean": 7 / 27,
        "val-aux/a/acc/best@2/mean": 5 / 9,
        "val-aux/a/acc/worst@2/mean": 1 / 9,
        "val-aux/a/acc/std@3": 2**0.5 / 3,
        "val-aux/a/reward/mean@3": 1 / 3,
        "val-core/b/reward/mean@3": 2,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.04)
    assert not [
        name for name in metrics if "/b/acc" in name or "/b/reward/maj" in name or "pred" in name
    ]
