"""What every engine must do. It runs inside a worker, on all ranks at once."""

from dataclasses import replace

import pytest
import torch

from rollout.batch import Finish
from rollout.engines.base import Request, Sampling
from tests.support.models import EOS, stock_model
from tests.support.versions import log_probs_on_a_kept_cache

PROMPT = tuple(range(20, 31))
LONG_PROMPT = tuple(range(10, 50))  # It is longer than a block of the prefix cache.


def complete(engine, *requests):
    for request in requests:
        engine.add(request)
    ended = {}
    for _ in range(200):
        ended.update((done.id, done) for done in engine.step())
    return [ended.get(request.id) for request in requests]


def check_contract(worker):
    worker.sync_weights()
    engine = worker.generation.engine
    model = stock_model(worker.training.roles["actor"].folder())

    def stock_log_probs(done, temperature=1.0):
        logits = model(torch.tensor([[*PROMPT, *done.token_ids]])).logits[0, len(PROMPT) - 1 : -1]
        return (logits / temperature).log_softmax(-1).detach()

    def picked(log_probs, done):
        return log_probs[range(len(done.token_ids)), done.token_ids].tolist()

    [greedy] = complete(engine, Request(0, PROMPT, Sampling(8, temperature=0), seed=0))
    assert greedy.token_ids == stock_log_probs(greedy).argmax(-1).tolist()
    assert (len(greedy.token_ids), greedy.finish) == (8, Finish.LENGTH)

    # A seed fixes the sample whatever else is in the batch, and log-probs are those at the temperature.
    request = Request(1, PROMPT, Sampling(8, temperature=0.7), seed=2**62)
    [alone] = complete(engine, request)
    again, other, _ = complete(engine, request, replace(request, id=2, seed=6), Request(3, (5, 6), request.sampling, 1))
    assert alone.token_ids == again.token_ids != other.token_ids
    assert again.log_probs == pytest.approx(picked(stock_log_probs(again, 0.7), again), abs=1e-3)

    # A stop token is kept, and counts as a stop even in the last place.
    end = max(place for place, token in enumerate(alone.token_ids) if token not in alone.token_ids[:place])
    for limit in (8, end + 1):
        [stopped] = complete(engine, replace(request, sampling=Sampling(limit, (alone.token_ids[end],), 0.7)))
        assert (stopped.token_ids, stopped.finish) == (alone.token_ids[: end + 1], Finish.STOP)

    # The model's own end-of-sequence id ends nothing unless it is asked for.
    many = complete(engine, *(Request(10 + n, PROMPT, Sampling(30, temperature=2), n) for n in range(80)))
    assert any(EOS in done.token_ids[:-1] for done in many)

    [top] = complete(engine, Request(4, PROMPT, Sampling(8, top_k=3), 0))
    best = stock_log_probs(top).topk(3)
    assert all(token in row for token, row in zip(top.token_ids, best.indices.tolist(), strict=True))
    assert top.log_probs == pytest.approx(picked(stock_log_probs(top) - best.values.logsumexp(-1, True), top), abs=1e-3)
    [nucleus] = complete(engine, Request(5, PROMPT, Sampling(8, top_p=1e-4), 0))
    assert nucleus.token_ids == greedy.token_ids

    engine.add(replace(request, id=6))
    engine.add(replace(request, id=7))
    assert engine.step() == []
    engine.clear_prefix_cache()  # It leaves running requests alone.
    assert all(paused.token_ids == alone.token_ids[:1] for paused in engine.abort([6]))
    assert [(done.id, done.token_ids) for _ in range(20) for done in engine.step()] == [(7, alone.token_ids)]

    engine.sleep()
    engine.wake("weights")
    engine.wake("kv_cache")
    with pytest.raises(RuntimeError, match="holds no weights"):
        engine.add(request)
    engine.load(worker.training.models["actor"].full_weights(engine.uses_checkpoint_names), 3)
    assert (engine.version, complete(engine, request)[0].token_ids) == (3, alone.token_ids)
    check_new_weights_under_running_requests(worker)
    return True


def check_new_weights_under_running_requests(worker):
    engine, actor = worker.generation.engine, worker.training.models["actor"]
    model = stock_model(worker.training.roles["actor"].folder())
    factors = {3: 1.0, 4: 1.5}
    weights = {key: {name: factor * w for name, w in model.state_dict().items()} for key, factor in factors.items()}
    engine.load(actor.full_weights(engine.uses_checkpoint_names), 3)
    request = Request(0, LONG_PROMPT, Sampling(12), 0)
    engine.add(request)
    for _ in range(4):
        engine.step()
    [before] = engine.progress([0, 1])
    engine.load(((name, 1.5 * tensor) for name, tensor in actor.full_weights(engine.uses_checkpoint_names)), 4)
    engine.add(replace(request, id=1))
    kept, later = sorted((done for _ in range(20) for done in engine.step()), key=lambda done: done.id)
    assert before.token_ids == kept.token_ids[: len(before.token_ids)]
    # A step that was in flight has run on the old weights, although its token came later.
    assert (kept.versions, later.versions) == ([3] * 4 + [4] * 8, [4] * 12)
    for done in (kept, later):
        expected = log_probs_on_a_kept_cache(model, weights, LONG_PROMPT, done.token_ids, done.versions)
        assert done.log_probs == pytest.approx(expected.tolist(), abs=1e-3)
