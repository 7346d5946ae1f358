"""What Tandem changes in vLLM's CPU worker."""

import math

import psutil
import pytest
import torch

from rollout.engines.base import Request, Sampling
from tests.support.engine_contract import complete
from tests.support.launches import ROLLOUT, needs_vllm
from tests.support.models import stock_model
from tests.support.workers import open_workers

pytestmark = needs_vllm


@pytest.mark.parametrize("top_k", [None, 300])
def test_tokens_are_drawn_with_the_probabilities_that_are_reported(top_k):
    from rollout.engines.vllm.cpu_sampler import sample

    torch.manual_seed(0)
    logits, draws = torch.randn(700), 40_000  # The last block of this vocabulary is not full.
    logits[::7] = logits[256:512] = -torch.inf
    tokens, log_probs = sample(
        logits.repeat(draws, 1), {}, top_k and torch.full([draws], top_k), None
    )
    kept = logits.topk(top_k or 700)
    expected = torch.zeros(700).scatter(0, kept.indices, kept.values.softmax(0))
    torch.testing.assert_close(log_probs[0].exp(), expected)
    counts, possible = tokens.bincount(minlength=700), expected > 0
    assert counts[~possible].sum() == 0
    chi_square = ((counts - draws * expected) ** 2 / (draws * expected))[possible].sum()
    freedom = possible.sum() - 1
    assert abs(chi_square - freedom) < 4 * math.sqrt(2 * freedom)


def test_logits_of_nan_give_a_token_whose_log_prob_shows_it():
    from rollout.engines.vllm.cpu_sampler import sample

    [token], [log_probs] = sample(torch.full((1, 700), torch.nan), {}, None, None)
    assert log_probs[token].isnan()


@pytest.mark.slow
def test_a_prompt_is_prefilled_once_and_sleep_frees_the_cache(ray_cluster, tiny_model):
    def check(worker):
        worker.sync_weights()
        engine, rows = worker.generation.engine, []
        [layer] = engine._engine.apply_model(lambda model: model.model.layers[0].mlp.down_proj)
        linear = layer.cpu_linear
        layer.cpu_linear = lambda x, *rest: rows.append(len(x)) or linear(x, *rest)
        # The first two prompts share a block. The last two end alike, but have no context in
        # common.
        prompts = [tuple(range(20, 70)), tuple(range(20, 61)), (5, *range(21, 61))] * 3
        requests = [Request(n, prompt, Sampling(4), seed=n) for n, prompt in enumerate(prompts)]
        model = stock_model(worker.training.roles["actor"].folder())
        for prompt, done in zip(prompts, complete(engine, *requests), strict=True):
            sequence = torch.tensor([[*prompt, *done.token_ids]])
            logits = model(sequence).logits[0, len(prompt) - 1 : -1]
            expected = logits.log_softmax(-1)[range(4), done.token_ids].tolist()
            assert done.log_probs == pytest.approx(expected, abs=1e-4)
        assert rows == [50 + 9 + 41, 9, 9, 9]

        [caches] = engine._engine.collective_rpc(
            lambda vllm_worker: vllm_worker.model_runner.kv_caches
        )
        cache_bytes = sum(cache.fill_(1).nbytes for cache in caches)
        awake = psutil.Process().memory_info().rss
        engine.sleep()
        return (awake - psutil.Process().memory_info().rss) / cache_bytes

    with open_workers(1) as load:
        assert load(tiny_model(), f"{ROLLOUT}.name=vllm").group.run(check)[0] > 0.9
