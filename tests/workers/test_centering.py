"""Score centering as the actor's loss, compared with TRL's own on a stock model."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.support import naive
from tests.support.kept_sets import with_random_sets, within
from tests.support.launches import ACTOR, ROLLOUT, config_with
from tests.support.models import stock_model
from tests.support.peers import needs_peers
from tests.support.trl_centering import trl_losses
from tests.support.workers import RecordingWorker, local_workers
from trainer.cluster.engine_choice import engine_problems
from workers.losses.centering import SamplerTop, centered_score
from workers.losses.objectives import actor_loss

TEMPERATURE, BAND = 0.2, (0.6, 2.0)
CENTERING = [
    f"{ACTOR}.policy_loss.loss_mode=score_centering",
    f"{ACTOR}.policy_loss={{centering_ratio_min:{BAND[0]},centering_ratio_max:{BAND[1]}}}",
    f"{ACTOR}.ppo_max_token_len_per_gpu=60",
    f"{ROLLOUT}.temperature={TEMPERATURE}",
]


@needs_peers
@pytest.mark.parametrize(
    "compiles", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
def test_the_loss_and_its_gradient_equal_trls_under_a_mismatch(tiny_model, compiles):
    torch.manual_seed(0)
    model, batch = stock_model(tiny_model()), naive.random_batch()
    batch, sets = with_random_sets(batch)
    # If the top were a whole set, rounding would decide on a term that has no gradient.
    is_small = sets.sum(-1) <= 8
    is_real = naive.padded(batch, np.ones(len(batch.mask), bool))
    policy = within(naive.logits(model, batch) / TEMPERATURE, batch, sets)[is_real]
    sampler = (policy.detach() + 0.7 * torch.randn_like(policy)).log_softmax(-1)
    tokens, advantages = torch.tensor(batch.token_ids).long(), torch.randn(len(policy))
    at_tokens, top = sampler.gather(-1, tokens[:, None])[:, 0], sampler.topk(8)
    top_ids = top.indices * top.values.isfinite()
    losses = trl_losses(policy, tokens, advantages, at_tokens, top_ids, top.values, BAND)
    batch = batch.with_columns(
        advantages=advantages.numpy(),
        sampler_log_probs=at_tokens.numpy(),
        sampler_top_ids=top_ids.numpy(),
        sampler_top_log_probs=top.values.numpy(),
    )

    line = [*CENTERING, f"{ACTOR}.use_torch_compile={compiles}"]
    with local_workers(
        tiny_model(), *line, worker_class=RecordingWorker, has_images=False
    ) as workers:
        config, actor = workers.config, workers.models.actor
        loss = partial(actor_loss, config=config.actor, correction=config.correction)
        for mask in (batch.mask, batch.mask & ~is_small):
            actor.forward_backward(batch.with_columns(mask=mask), loss)
            metrics = actor.optim_step(0.0)
            expected = losses[mask].mean()
            model.zero_grad()
            expected.backward(retain_graph=True)
            wanted = {name: weight.grad for name, weight in model.named_parameters()}
            assert naive.relative_error(workers.group.gradients("actor")[0][-1], wanted) < 1e-4
        if compiles:
            assert workers.group.worker.training.models["actor"].module.compiler.failure is None
    assert metrics["actor/pg_loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert 0.2 < metrics["actor/pg_clipfrac"] < 0.8


def test_a_constant_advantage_has_no_gradient_on_average():
    torch.manual_seed(0)
    logits = torch.randn(6, dtype=torch.float64, requires_grad=True)
    policy, sampler = logits.log_softmax(-1), torch.randn(6, dtype=torch.float64).log_softmax(-1)

    def drift(top_log_probs):
        """Each token of the vocabulary is sampled at one position, and weighted by its chance."""
        top = SamplerTop(policy.expand(6, 6), top_log_probs.expand(6, 6))
        score, _ = centered_score(policy, sampler, top, 0.25, 2.5)
        return torch.autograd.grad(sampler.exp() @ score, logits, retain_graph=True)[0].norm()

    assert drift(sampler) < 1e-12
    assert drift(torch.full_like(sampler, -torch.inf)) > 0.01


@pytest.mark.parametrize("argument", ["max_logprobs=4", "logprobs_mode=raw_logprobs"])
def test_vllm_must_report_the_likeliest_tokens_as_sampled(argument):
    config = config_with(*CENTERING, f"+{ROLLOUT}.engine_kwargs.vllm.{argument}")
    [problem] = engine_problems(config, has_vllm=True)
    assert "cannot report the 8 likeliest" in problem
