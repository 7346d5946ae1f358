"""What every engine must do. It runs inside a worker, on all ranks at once."""

import json
from dataclasses import replace

import jsonschema
import pytest
import torch

from rollout.batch import Finish
from rollout.engines.base import MAX_TOP_LOG_PROBS, Completion, Request, Sampling
from rollout.engines.constraints import Json
from rollout.engines.resumable import RequestChanges, ResumableRequests
from tests.support.kept_sets import as_mask
from tests.support.models import EOS, stock_model
from tests.support.versions import log_probs_on_a_kept_cache

PROMPT = tuple(range(20, 31))
LONG_PROMPT = tuple(range(10, 50))  # It is longer than a block of the prefix cache.
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "word": {"type": "string", "maxLength": 4}},
    "required": ["ok", "word"],
    "additionalProperties": False,
}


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

    # A seed fixes the sample whatever else is in the batch, and log-probs are those at the
    # temperature.
    request = Request(1, PROMPT, Sampling(8, temperature=0.7), seed=2**62)
    [alone] = complete(engine, request)
    again, other, _ = complete(
        engine, request, replace(request, id=2, seed=6), Request(3, (5, 6), request.sampling, 1)
    )
    assert alone.token_ids == again.token_ids != other.token_ids
    assert again.log_probs == pytest.approx(picked(stock_log_probs(again, 0.7), again), abs=1e-3)

    # A stop token is kept, and counts as a stop even in the last place.
    end = max(
        place for place, token in enumerate(alone.token_ids) if token not in alone.token_ids[:place]
    )
    for limit in (8, end + 1):
        [stopped] = complete(
            engine, replace(request, sampling=Sampling(limit, (alone.token_ids[end],), 0.7))
        )
        assert (stopped.token_ids, stopped.finish) == (alone.token_ids[: end + 1], Finish.STOP)

    # The model's own end-of-sequence id ends nothing unless it is asked for.
    many = complete(
        engine, *(Request(10 + n, PROMPT, Sampling(30, temperature=2), n) for n in range(80))
    )
    assert any(EOS in done.token_ids[:-1] for done in many)

    [top] = complete(engine, Request(4, PROMPT, Sampling(8, top_k=3), 0))
    best = stock_log_probs(top).topk(3)
    assert all(
        token in row for token, row in zip(top.token_ids, best.indices.tolist(), strict=True)
    )
    assert top.log_probs == pytest.approx(
        picked(stock_log_probs(top) - best.values.logsumexp(-1, True), top), abs=1e-3
    )
    [nucleus] = complete(engine, Request(5, PROMPT, Sampling(8, top_p=1e-4), 0))
    assert nucleus.token_ids == greedy.token_ids

    check_kept_sets_and_top_log_probs(engine, stock_log_probs)
    check_constraints(engine, stock_log_probs, worker.training.roles["actor"].tokenizer().backend)

    engine.add(replace(request, id=6))
    engine.add(replace(request, id=7))
    assert engine.step() == []
    engine.clear_prefix_cache()  # It leaves running requests alone.
    assert all(state.tokens.token_ids == alone.token_ids[:1] for state in engine.running([6]))
    engine.abort([6])
    assert [(done.id, done.token_ids) for _ in range(20) for done in engine.step()] == [
        (7, alone.token_ids)
    ]

    engine.sleep()
    engine.wake("weights")
    engine.wake("kv_cache")
    with pytest.raises(RuntimeError, match="holds no weights"):
        engine.add(request)
    engine.load(worker.training.models["actor"].full_weights(engine.uses_checkpoint_names), 3)
    assert (engine.version, complete(engine, request)[0].token_ids) == (3, alone.token_ids)
    check_new_weights_under_running_requests(worker)
    return True


def assert_sampled_from_its_sets(done, log_probs):
    """The reported log-probs are the model's, normalised over the reported sets.

    Return those sets.
    """
    kept = as_mask(done.kept_sets)
    expected = log_probs.masked_fill(~kept, -torch.inf).log_softmax(-1)
    assert done.log_probs == pytest.approx(
        expected[range(len(kept)), done.token_ids].tolist(), abs=1e-3
    )
    for reported, row in zip(done.top_log_probs, expected, strict=False):
        assert list(reported.values()) == pytest.approx(row[list(reported)].tolist(), abs=1e-3)
        assert list(reported.values()) == pytest.approx(
            row.topk(len(reported)).values.tolist(), abs=1e-3
        )
    return kept


def check_kept_sets_and_top_log_probs(engine, stock_log_probs):
    """Requests of all kinds run in one batch, and each gets only what it has asked for."""
    requests = [
        Request(20, PROMPT, Sampling(6, temperature=0.7, top_k=3), 0, top_log_probs=5),
        Request(21, PROMPT, Sampling(6, temperature=0.7, top_p=0.8), 1, top_log_probs=2),
        Request(
            22, PROMPT, Sampling(6, temperature=0, top_k=3), 2, top_log_probs=MAX_TOP_LOG_PROBS
        ),
        Request(23, PROMPT, Sampling(6, top_p=0.8, is_trained=False), 3),
        Request(24, PROMPT, Sampling(6), 4),
    ]
    top_k, top_p, greedy, *others = complete(engine, *requests)
    log_probs = stock_log_probs(top_k, 0.7)
    best = log_probs >= log_probs.topk(3).values[:, -1:]
    assert torch.equal(assert_sampled_from_its_sets(top_k, log_probs), best)
    probs = stock_log_probs(top_p, 0.7).exp()
    kept = assert_sampled_from_its_sets(top_p, probs.log())
    mass, weakest = (probs * kept).sum(-1), probs.masked_fill(~kept, 1).amin(-1)
    assert ((mass > 0.8 - 1e-4) & (mass - weakest < 0.8 + 1e-4)).all()
    assert (probs.masked_fill(kept, 0).amax(-1) < weakest * 1.001).all()
    sizes = [list(map(len, done.top_log_probs)) for done in (top_k, top_p, greedy, *others)]
    assert sizes == [[3] * 6, [2] * 6, [MAX_TOP_LOG_PROBS] * 6, [], []]
    assert [next(iter(row.items())) for row in greedy.top_log_probs] == list(
        zip(greedy.token_ids, greedy.log_probs, strict=True)
    )
    assert [done.kept_sets for done in (greedy, *others)] == [[]] * 3


def check_constraints(engine, stock_log_probs, tokenizer):
    """A constraint holds beside free requests, with top-p and greedily, and across pauses."""
    samplings = [
        Sampling(80, (EOS,), 0.7),
        Sampling(80, (EOS,), 0.7, top_p=0.8),
        Sampling(80, (EOS,), 0),
    ]
    requests = [
        Request(
            30 + number,
            PROMPT,
            sampling,
            number,
            constraint=Json(SCHEMA),
            top_log_probs=2,
            streams=True,
        )
        for number, sampling in enumerate(samplings)
    ]
    free = Request(40, PROMPT, Sampling(20, (), 0.7), 0)
    bad = replace(requests[0], id=41, constraint=Json({"type": "colour"}))
    [alone] = complete(engine, free)
    beside, refused, *replies = complete(engine, free, bad, *requests)
    assert (beside.token_ids, beside.kept_sets, beside.error) == (alone.token_ids, [], None)
    assert "colour" in refused.error

    resumable, parts = ResumableRequests(engine), []
    resumable.apply(RequestChanges([(request, None) for request in requests], []))
    for step in range(600):
        replies += resumable.step()
        parts += resumable.take_streamed()
        if step % 7 == 6:
            resumable.pause()
    assert len(replies) == 6
    for done in replies:
        assert (done.error, done.finish, done.token_ids[-1]) == (None, Finish.STOP, EOS)
        jsonschema.validate(json.loads(tokenizer.decode(done.token_ids[:-1])), SCHEMA)
        if done.id != requests[-1].id:
            sizes = assert_sampled_from_its_sets(done, stock_log_probs(done, 0.7)).sum(-1)
            assert sizes[0] == sizes[-1] == 1 < sizes.max()
            assert done.log_probs[0] == done.log_probs[-1] == 0
    for done in replies[3:]:
        streamed = Completion.joined([part for part in parts if part.id == done.id])
        assert replace(streamed, finish=Finish.STOP) == done.part(0, -1)


def check_new_weights_under_running_requests(worker):
    engine, actor = worker.generation.engine, worker.training.models["actor"]
    model = stock_model(worker.training.roles["actor"].folder())
    factors = {3: 1.0, 4: 1.5}
    weights = {
        key: {name: factor * w for name, w in model.state_dict().items()}
        for key, factor in factors.items()
    }
    engine.load(actor.full_weights(engine.uses_checkpoint_names), 3)
    request = Request(0, LONG_PROMPT, Sampling(12), 0)
    engine.add(request)
    for _ in range(4):
        engine.step()
    [before] = [state.completion() for state in engine.running([0, 1])]
    engine.load(
        ((name, 1.5 * tensor) for name, tensor in actor.full_weights(engine.uses_checkpoint_names)),
        4,
    )
    engine.add(replace(request, id=1))
    kept, later = sorted(
        (done for _ in range(20) for done in engine.step()), key=lambda done: done.id
    )
    assert before.token_ids == kept.token_ids[: len(before.token_ids)]
    # A step that was in flight has run on the old weights, although its token came later.
    assert (kept.versions, later.versions) == ([3] * 4 + [4] * 8, [4] * 12)
    for done in (kept, later):
        expected = log_probs_on_a_kept_cache(
            model, weights, LONG_PROMPT, done.token_ids, done.versions
        )
        assert done.log_probs == pytest.approx(expected.tolist(), abs=1e-3)
