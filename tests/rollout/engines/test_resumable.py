"""Requests that are held in the engine, and their stop texts."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from benchmarks.random_model import byte_tokenizer
from rollout.batch import Finish
from rollout.engines.base import Request, Sampling
from rollout.engines.builtin.engine import BuiltinEngine, Limits
from rollout.engines.resumable import RequestChanges, ResumableRequests
from rollout.engines.stop_texts import StopTexts
from rollout.models.meta_model import build_meta_model, stored_tensors
from tests.support.models import stock_model


def stopped_at(decode, tokens, stop, earlier=0):
    """Return how many of the tokens there are when the request stops.

    That many `earlier` came before a pause.
    """
    texts = StopTexts(decode)
    texts.watch(7, stop, tokens[:earlier])
    return next(
        (
            end
            for end in range(earlier, len(tokens) + 1)
            if texts.is_complete(7, tokens[earlier:end])
        ),
        None,
    )


@pytest.mark.parametrize("earlier", [0, 5])
@pytest.mark.parametrize("stop", ["</a>", "/a> ", "é", "> 好", "\n\n"])
def test_a_request_stops_at_the_token_that_completes_its_text(stop, earlier):
    tokenizer, text = byte_tokenizer(), "a> </a> 好\n é\n\n</a>"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    expected = len(text[: text.index(stop) + len(stop)].encode())
    assert stopped_at(tokenizer.decode, tokens, ("never", stop), earlier) == expected


def test_a_space_counts_that_the_tokenizer_strips_from_a_lone_token():
    tokenizer = Tokenizer(models.BPE({"▁Say": 0, ":": 1, "▁it": 2}, []))
    tokenizer.decoder = decoders.Metaspace()
    assert stopped_at(tokenizer.decode, [0, 1, 2, 2], (": ",)) == 3


def test_tokens_that_cannot_end_a_stop_text_are_decoded_only_once():
    tokenizer, calls = byte_tokenizer(), []
    tokens = tokenizer.encode("ab" * 50, add_special_tokens=False)
    assert (
        stopped_at(lambda ids: calls.append(ids) or tokenizer.decode(ids), tokens, ("</a>",))
        is None
    )
    assert len(calls) == 2


@pytest.mark.parametrize(("keeps", "prompts"), [(True, [3, 3, 3]), (False, [3, 3, 5, 3])])
def test_a_held_request_is_not_prefilled_again(tiny_model, keeps, prompts):
    model, added = stock_model(tiny_model()), []
    engine = BuiltinEngine(
        build_meta_model(model.config, torch.float32, False), torch.device("cpu"), Limits(rows=1)
    )
    engine.load(stored_tensors(model).items(), 0)
    engine.add = lambda request: (
        added.append(len(request.prompt_ids)) or BuiltinEngine.add(engine, request)
    )
    requests = ResumableRequests(engine, keeps_kv_cache=keeps)
    requests.apply(
        RequestChanges([(Request(key, (5, 6, 7), Sampling(4), key), None) for key in range(2)], [])
    )
    assert requests.step() + requests.step() == []
    requests.hold()
    assert [len(requests.so_far[key].token_ids) for key in range(2)] == [2, 0]
    assert requests.sampled_tokens == 2
    engine.load(stored_tensors(model).items(), 1)
    ended = [done for _ in range(8) for done in requests.step()]
    found = [(done.versions, done.finish) for done in ended]
    assert found == [([0, 0, 1, 1], Finish.LENGTH), ([1] * 4, Finish.LENGTH)]
    # The second had only waited, and is added again in either case.
    assert (added, requests.sampled_tokens) == (prompts, 8)


@pytest.mark.parametrize("keeps", [True, False])
def test_a_stream_has_each_token_once_across_pauses(tiny_model, keeps):
    model = stock_model(tiny_model())
    meta_model = build_meta_model(model.config, torch.float32, False)
    engine = BuiltinEngine(meta_model, torch.device("cpu"), Limits(rows=2))
    engine.load(stored_tensors(model).items(), 0)
    requests = ResumableRequests(engine, keeps_kv_cache=keeps)
    added = [Request(key, (5, 6, 7), Sampling(7), key, streams=not key) for key in range(2)]
    requests.apply(RequestChanges([(request, None) for request in added], []))
    parts, ended = [], []
    for step in range(7):
        ended += requests.step()
        parts += requests.take_streamed()
        if step in (1, 2):
            requests.hold()
    whole = ended[0]
    assert {(part.id, part.finish) for part in parts} == {(whole.id, Finish.PAUSED)}
    assert [part.token_ids for part in parts] == [[token] for token in whole.token_ids[:6]]
    assert [part.log_probs for part in parts] == [[value] for value in whole.log_probs[:6]]
