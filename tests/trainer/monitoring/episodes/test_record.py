"""The terms and the tokens of an episode's record."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from config.secrets import KnownSecrets
from rollout.chat.trace import Trace
from tests.support.launches import config_with
from tests.support.models import byte_tokenizer
from trainer.episodes.reward_terms import Terms, total
from trainer.monitoring.episodes.segments import Pieces, hidden_across
from trainer.monitoring.episodes.terms import terms_of

KEY = "ghp_0123456789abcdefghij"
JUDGE = "reward.judge={url:'http://127.0.0.1:1/v1',weight:7}"
RULES = {
    "none": ([], None, {}),
    "own": (["custom_reward_function.path=r.py"], {"score": 0.3}, {"rule": (0.3, 1)}),
    "weighted": (["reward.rule_weight=2"], {"score": 0.3}, {"rule": (0.3, 2)}),
    "several": (
        ["reward={functions:['a.py:f','b.py:f'],weights:[2,-1]}"],
        {"score": 0.5, "f": 0.5, "f_2": 0.5},
        {"f": (0.5, 2), "f_2": (0.5, -1)},
    ),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("weight", [1, 5])
def test_the_terms_are_those_that_scoring_has_added_up(rule, weight):
    overrides, by_function, of_function = RULES[rule]
    for has_judge in (False, True):
        line = [*overrides, f"reward.agent_weight={weight}", *[JUDGE] * has_judge]
        config = config_with(*line).reward
        for result, turns in itertools.product([None, 0.125], [[], [0.5, -0.25]]):
            function, expected = by_function, dict(of_function)
            if not (function or has_judge or result):  # The built-in scorer stands in.
                function, expected = {"score": 0.0}, {"rule": (0, 1)}
            expected |= {"judge": (0.75, 7)} if has_judge else {}
            expected |= {"agent": ((result or 0) + sum(turns), weight)} if result or turns else {}
            judge = {"score": 0.75, "judge": 0.75} if has_judge else None
            trace = Trace(reward=result, turn_rewards=turns)
            fields = total(
                Terms(result and {"score": result}, function, None, judge), trace, config
            )
            terms = terms_of(fields["score"], fields, trace, config)
            assert {one["name"]: (one["score"], one["weight"]) for one in terms} == expected


def test_penalties_and_failures_are_terms_too():
    config = config_with(
        "reward={length_penalty:0.25,reward_kwargs:{overlong_buffer_cfg:{enable:true,len:4}}}",
        "reward.reward_manager.name=dapo",
    ).reward
    terms = terms_of(-0.25, {"score": 1, "length_penalty": -0.75}, None, config)
    expected = [("rule", 1, 1), ("length_penalty", 3, -0.25), ("overlong_penalty", -0.5, 1)]
    assert [tuple(term.values()) for term in terms] == expected
    [term] = terms_of(-2, {"score": -2, "failure_kind": "policy"}, None, config)
    assert (term["name"], term["score"]) == ("failure", -2)


def with_spaces_and_bytes():
    """A tokenizer in the manner of Llama 2's, which drops the space at the start of a text."""
    tokens = ["\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    spaces = decoders.Replace("\u2581", " ")
    tokenizer.decoder = decoders.Sequence(
        [spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return TokenizersBackend(tokenizer_object=tokenizer)


@pytest.mark.parametrize(("make", "lead"), [(byte_tokenizer, ""), (with_spaces_and_bytes, " ")])
def test_each_token_has_a_piece_and_together_they_spell_the_text(make, lead):
    backend, text = make(), "a a  \u00e9\u4e16\u754c\U0001f600\U0001f600 a" + "\u4e16" * 20
    ids = backend.encode(text, add_special_tokens=False)
    pieces = Pieces(SimpleNamespace(backend=backend)).of(ids)
    assert ("".join(pieces), len(pieces)) == (lead + text, len(ids))
    assert {"\u4e16", "\u754c", "\U0001f600"} <= {*pieces}


@given(st.lists(st.integers(0, 60), max_size=20))
def test_a_secret_is_hidden_wherever_the_tokens_divide_it(cuts):
    text = f"use {KEY} or {KEY}."
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), 99])]
    hidden = hidden_across(pieces, KnownSecrets())
    assert ("".join(hidden), len(hidden)) == ("use <hidden> or <hidden>.", len(pieces))
