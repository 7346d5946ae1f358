"""The losses against teachers that give log-probs, compared with verl's own on stock models."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from config.schema import TeacherLossConfig
from tests.support import naive
from tests.support.kept_sets import log_probs_and_entropy, with_random_sets
from tests.support.launches import ACTOR, ROLLOUT
from tests.support.models import stock_model
from tests.support.peers import needs_peers
from tests.support.verl_distillation import verl_loss
from tests.support.workers import RecordingWorker, local_workers, open_workers
from workers.losses.teacher import teacher_loss

TOP_K = 6
BY_GRADIENT = {"use_policy_gradient": True}
CASES = [
    {},
    {"loss_mode": "abs", "use_task_rewards": False, "distillation_loss_coef": 3.0},
    {"loss_mode": "mse", "loss_max_clamp": 0.3, "distillation_loss_coef": 0.4},
    {"loss_mode": "k1", "loss_max_clamp": 0.8, "clip_ratio_high": 0.05, **BY_GRADIENT},
    {"loss_mode": "forward_kl_topk", "use_task_rewards": False},
    {"loss_mode": "forward_kl_topk", "log_prob_min_clamp": -5.5, **BY_GRADIENT},
]


def with_teachers(tiny_model):
    return [
        "distillation.enabled=true",
        f"distillation.teacher_models.own.model_path={tiny_model('qwen2')}",
        "distillation.distillation_loss.loss_mode=forward_kl_topk",
        f"distillation.distillation_loss.topk={TOP_K}",
        f"{ACTOR}.ppo_max_token_len_per_gpu=60",
    ]


def taught(workers, batch, settings):
    teacher, rows = workers.models["teacher.own"], batch.with_columns(kept_sets=None)
    if settings.top_k:
        rows = teacher.forward(rows, teacher_log_probs="top_log_probs", listed_ids="top_ids")
        return batch.join(rows, "teacher_log_probs", "listed_ids")
    log_probs = teacher.forward(rows, teacher_log_probs="log_probs").teacher_log_probs
    return batch.with_columns(
        listed_ids=batch.token_ids[:, None], teacher_log_probs=log_probs[:, None]
    )


def update(workers, batch, settings, mode="token-mean"):
    actor = replace(workers.config.actor, loss_agg_mode=mode)
    loss = partial(teacher_loss, config=settings, actor=actor, correction=workers.config.correction)
    workers.models.actor.forward_backward(taught(workers, batch, settings), loss)
    metrics = workers.models.actor.optim_step(0.0)
    return workers.group.gradients("actor")[0][-1], metrics


def assert_equal_to_verl(workers, tiny_model):
    student, batch = stock_model(tiny_model()), naive.random_batch()
    teacher_logits = naive.logits(stock_model(tiny_model("qwen2")), batch).detach()
    noise = np.random.default_rng(0).normal(size=(3, len(batch.mask))).astype(np.float32)
    batch = batch.with_columns(
        old_log_probs=workers.with_old_log_probs(batch).old_log_probs + 0.6 * noise[0],
        advantages=noise[1],
        importance_weights=np.exp(0.2 * noise[2]),
    )
    columns = {
        "response_mask": batch.mask,
        "old_log_probs": batch.old_log_probs,
        "advantages": batch.advantages,
        "rollout_is_weights": batch.importance_weights,
    }
    data = {name: naive.padded(batch, column) for name, column in columns.items()}
    token_ids = naive.padded(batch, batch.token_ids).long()
    for number, case in enumerate(CASES):
        settings = TeacherLossConfig(topk=TOP_K, **case)
        mode = "seq-mean-token-mean" if number % 2 else "token-mean"
        logits = naive.logits(student, batch)
        loss, expected = verl_loss(logits, teacher_logits, token_ids, data, settings, mode)
        gradient, metrics = update(workers, batch, settings, mode)
        assert naive.relative_error(gradient, naive.gradients(student, loss)) < 1e-4, case
        for name in [name for name in metrics if "/distillation/" in name]:
            theirs = torch.as_tensor(expected[name.removeprefix("actor/")]).item()
            assert metrics[name] == pytest.approx(theirs, abs=1e-5), (case, name)


@needs_peers
def test_losses_gradients_and_metrics_equal_verls(tiny_model):
    line = with_teachers(tiny_model)
    with local_workers(tiny_model(), *line, worker_class=RecordingWorker) as workers:
        assert_equal_to_verl(workers, tiny_model)


@needs_peers
@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_sharding_and_sequence_parallelism_change_nothing(tiny_model):
    with open_workers(2) as load:
        for ranks in (1, 2):
            split = f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size={ranks}"
            assert_equal_to_verl(load(tiny_model(), *with_teachers(tiny_model), split), tiny_model)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_models_are_compared_as_they_are_however_the_student_samples(tiny_model, temperature):
    batch, sets = with_random_sets(naive.random_batch())
    student, mask = stock_model(tiny_model()), naive.padded(batch, batch.mask)
    teacher, _ = naive.log_probs_and_entropy(stock_model(tiny_model("qwen2")), batch)
    untempered, _ = naive.log_probs_and_entropy(student, batch)
    as_sampled, _ = log_probs_and_entropy(naive.logits(student, batch) / temperature, batch, sets)
    loss = naive.average((untempered - teacher).square() / 2 - as_sampled, mask)

    line = [*with_teachers(tiny_model), f"{ROLLOUT}.temperature={temperature}"]
    with local_workers(tiny_model(), *line, worker_class=RecordingWorker) as workers:
        batch = batch.with_columns(advantages=np.ones(len(batch.mask), np.float32))
        gradient, _ = update(workers, batch, TeacherLossConfig(loss_mode="k2"))
    assert naive.relative_error(gradient, naive.gradients(student, loss)) < 1e-4
