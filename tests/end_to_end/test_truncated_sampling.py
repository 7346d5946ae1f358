"""Whole runs with top-p, and the features that compute log-probs or keep responses for later."""

import pytest

from tests.support.launches import (
    ACTOR,
    GAP,
    MODEL,
    ROLLOUT,
    read_metrics,
    resumed_copy,
    series,
    train,
)
from tests.support.tasks import COLOCATED, SEPARATE, STALENESS, uneven_task, waiting_agent

pytestmark = pytest.mark.slow
# The weights hardly move, so every log-prob of a token must be the sampler's, however old it is.
FROZEN = [
    f"{ROLLOUT}.top_p=0.7",
    f"{ACTOR}.optim.lr=1e-9",
    "data={train_batch_size:4,val_files:null}",
]
SDPO = [
    f"{ACTOR}.policy_loss.loss_mode=sdpo",
    f"{ACTOR}.self_distillation.success_reward_threshold=0.1",
]
COMBINATIONS = {
    "ppo": [
        "algorithm={adv_estimator:gae,use_kl_in_reward:true}",
        f"{ACTOR}={{ppo_epochs:2,ppo_mini_batch_size:2,entropy_coeff:0.01}}",
        f"{ACTOR}={{use_kl_loss:true,kl_loss_type:abs}}",
    ],
    "lora": [*COLOCATED, f"{MODEL}.lora_rank=4", f"{ACTOR}={{use_kl_loss:true,kl_loss_type:abs}}"],
    "sdpo": [*COLOCATED, *SDPO],
    "sampled sdpo": [*SDPO, f"{ACTOR}.self_distillation={{full_logit_distillation:false,alpha:1}}"],
    "remax": [*COLOCATED, "algorithm.adv_estimator=remax"],
    "budget": ["algorithm.rollout_budget.enable=true"],
    "agent": [*COLOCATED, "algorithm.filter_groups.enable=true"],
    "separate": SEPARATE,
}


@pytest.mark.parametrize("name", COMBINATIONS)
def test_every_log_prob_is_over_the_kept_set(request, tmp_path, tiny_model, name):
    line = [
        *uneven_task(tmp_path, tiny_model()),
        *FROZEN,
        *COMBINATIONS[name],
        "trainer={total_training_steps:3,save_freq:1}",
        *(waiting_agent(tmp_path) if name == "agent" else ()),
    ]
    if name == "separate":
        request.getfixturevalue("ray_cluster")
    train(*line)
    runs = [read_metrics(tmp_path)]
    if name in ("lora", "agent"):
        runs.append(resumed_copy(line, tmp_path, 1))
    for metrics in runs:
        assert max(series(metrics, GAP)) < 1e-3 and min(series(metrics, "actor/grad_norm")) > 0
        assert min(series(metrics, "kept_sets/bytes_per_token")) > 0
        for divergence in ("actor/kl_loss", "actor/ppo_kl", "actor/reward_kl_penalty"):
            assert all(abs(value) < 1e-3 for value in series(metrics, divergence))
        if any("async" in option for option in line):
            assert max(series(metrics, STALENESS)) >= 1
