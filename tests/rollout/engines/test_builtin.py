import pytest
import torch

from config.schema import ModelConfig
from rollout.engines.base import Request, Sampling
from rollout.engines.builtin.engine import BuiltinEngine, Limits
from rollout.engines.builtin.sampling import sample_tokens
from rollout.engines.memory import cached_numbers_per_token
from rollout.models.experts import expert_count
from rollout.models.meta_model import build_meta_model, read_architecture, stored_tensors
from tests.support.engine_contract import complete
from tests.support.models import FAMILIES, stock_model
from tests.support.simulated_cuda import simulated_cuda


def engine_for(folder, limits, device="cpu", records_experts=False):
    meta_model = build_meta_model(read_architecture(folder, ModelConfig()), torch.float32)
    engine = BuiltinEngine(meta_model, torch.device(device), limits, records_experts)
    engine.load(stored_tensors(stock_model(folder)).items(), 0)
    return engine


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_it_keeps_within_its_budget_of_bytes_and_samples_the_same(tiny_model, family):
    """The peak is the simulated device's own count of the tensors that are alive."""
    requests = [Request(n, tuple(range(n, 150 + 3 * n)), Sampling(3 + n % 3), n) for n in range(24)]
    budget, peaks, samples = 3 * 2**20, [], []
    for limits in (Limits(256, 10**6), Limits(256, memory_bytes=budget)):
        with simulated_cuda() as gpu:
            engine = engine_for(tiny_model(family), limits, "cuda")
            weights, ended = gpu.allocated, []
            for request in requests:
                engine.add(request)
            while len(ended) < len(requests):
                ended += engine.step()
            peaks.append(gpu.peak - weights)
        samples.append({completion.id: completion.token_ids for completion in ended})
    assert budget / 4 < peaks[1] < budget < peaks[0] / 3
    assert samples[0] == samples[1]


@pytest.mark.parametrize("prefill_tokens", [8192, 7])
@pytest.mark.parametrize("family", FAMILIES)
def test_uneven_batches_give_the_log_probs_of_stock_transformers(
    tiny_model, family, prefill_tokens
):
    model = stock_model(tiny_model(family))
    engine = engine_for(tiny_model(family), Limits(5, prefill_tokens))
    sampling = Sampling(10, stop_ids=tuple(range(60)))
    requests = [Request(n, tuple(range(70, 71 + n // 2 * 3)), sampling, n) for n in range(9)]
    ended = complete(engine, *requests)
    assert len({len(completion.token_ids) for completion in ended}) > 2
    assert_stock_log_probs(model, requests, ended)


def assert_stock_log_probs(model, requests, ended):
    for request, completion in zip(requests, ended, strict=True):
        sequence = torch.tensor([[*request.prompt_ids, *completion.token_ids]])
        logits = model(sequence).logits[0, len(request.prompt_ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), completion.token_ids]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def computed_tokens(engine, *prompts):
    """The tokens that go through the model, padding included, when each prompt gets one more."""
    counts = []
    hook = engine._model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.append(ids[0].numel())
    )
    complete(
        engine, *(Request(n, tuple(prompt), Sampling(1), n) for n, prompt in enumerate(prompts))
    )
    hook.remove()
    return sum(counts)


def test_a_prefix_is_computed_once_until_the_weights_change(tiny_model):
    engine, system = engine_for(tiny_model("llama"), Limits(8)), list(range(32))
    assert computed_tokens(engine, *([*system, 100 + n, 7, 7] for n in range(4))) == 32 + 4 * 3
    assert computed_tokens(engine, [*system, *range(50, 66)]) == 16
    assert computed_tokens(engine, [*system, *range(50, 70)]) == 4
    assert computed_tokens(engine, system) == 8, "the last token's logits are not cached"
    assert computed_tokens(engine, [99, *system[1:], 7]) == 33, (
        "equal blocks after another beginning differ"
    )
    engine.load(stored_tensors(stock_model(tiny_model("llama"))).items(), 1)
    assert computed_tokens(engine, [*system, 7]) == 33


def test_a_full_prefix_cache_drops_the_ends_of_its_oldest_prompts(tiny_model):
    per_token = 4 * cached_numbers_per_token(stock_model(tiny_model("llama")).config)
    engine = engine_for(tiny_model("llama"), Limits(8, prefix_cache_bytes=48 * per_token))
    first, second, too_long = range(33), range(40, 73), range(80, 180)
    counts = [
        computed_tokens(engine, prompt)
        for prompt in (first, second, second, first, too_long, too_long)
    ]
    assert counts == [33, 33, 1, 17, 100, 52]
    without = engine_for(tiny_model("llama"), Limits(8, prefix_cache_bytes=0))
    assert [computed_tokens(without, first) for _ in range(2)] == [33, 33]


@pytest.mark.parametrize("family", FAMILIES)
def test_later_turns_give_the_log_probs_of_stock_transformers_and_the_same_experts(
    tiny_model, family
):
    model = stock_model(tiny_model(family))
    records = bool(expert_count(model))
    cached, uncached = (
        engine_for(tiny_model(family), Limits(8, 40, prefix_cache_bytes=size), "cpu", records)
        for size in (2**20, 0)
    )
    prompts = [(*range(70, 89), *range(100 + n, 101 + 6 * n)) for n in range(4)]
    for turn in range(3):
        requests = [Request(n, prompts[n // 2], Sampling(4), n) for n in range(8)]
        ended = complete(cached, *requests)
        assert_stock_log_probs(model, requests, ended)
        for ours, expected in zip(ended, complete(uncached, *requests), strict=True):
            assert ours.token_ids == expected.token_ids
            assert not records or ours.routed_experts.tolist() == expected.routed_experts.tolist()
        prompts = [
            (*prompt, *ended[2 * n].token_ids, *range(n)) for n, prompt in enumerate(prompts)
        ]
        # It is shorter than what the others have left to compute.
        prompts[0] = prompts[0] if turn else (5, 6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_sampled_in_proportion(options, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(1000, 4)
    tokens, _ = sample_tokens(logits, Sampling(1, **options), torch.arange(1000) / 1000)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=0.002)
