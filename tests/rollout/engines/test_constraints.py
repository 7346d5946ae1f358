"""What a constraint lets a model write, and how one that cannot be followed is reported."""

import subprocess
import sys

import pytest

from benchmarks.random_model import byte_tokenizer
from config.schema import PolicyModelConfig
from rollout.engines.base import Request, Sampling
from rollout.engines.constraints import (
    ConstraintError,
    Json,
    OneOf,
    Regex,
    Repeat,
    Series,
    Text,
    TextUntil,
    check_constraint,
)
from rollout.engines.grammars import Grammars
from rollout.tokenizer import Tokenizer
from tests.support.launches import ROLLOUT, ROOT, config_with
from tests.support.models import EOS, VOCABULARY
from trainer.cluster.engine_choice import engine_problems

NUMBER = {
    "type": "object",
    "properties": {"x": {"$ref": "#/$defs/n"}},
    "$defs": {"n": {"type": "integer"}},
}
THINKING = Repeat(Series((Text("<think>"), TextUntil("</think>"), Regex(r"\s{0,2}"))), 0, 1)
CALLS = [
    Series((Text(f"<tool_call>{name}"), Json(NUMBER), Text("</tool_call>")))
    for name in ("f", 'g/"é')
]
TOOLS = Series((THINKING, Repeat(OneOf(tuple(CALLS)), 1)))


@pytest.fixture(scope="module", params=["special", "added", "spelled"])
def tokenizer(request, tmp_path_factory):
    """Models have tags as special tokens, as plain added tokens, or not as tokens at all."""
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    folder = tmp_path_factory.mktemp("tokenizer")
    backend = byte_tokenizer(special=tags if request.param == "special" else ())
    backend.add_tokens(tags if request.param == "added" else [])
    backend.save_pretrained(folder)
    return Tokenizer(folder, PolicyModelConfig(path=str(folder)))


def guide_of(tokenizer, constraint, earlier=()):
    request = Request(
        0,
        (9, *earlier),
        Sampling(99, (EOS,)),
        0,
        constraint=constraint,
        resumed_tokens=len(earlier),
    )
    return Grammars(tokenizer, VOCABULARY).guide(request)


def allows(guide, token):
    return bool(guide.next_bitmap()[token // 32] >> token % 32 & 1)


@pytest.mark.parametrize(
    ("constraint", "text", "expected"),
    [
        (TOOLS, '<tool_call>f{"x": 1}</tool_call>', True),
        (
            TOOLS,
            '<think>a\n{ é</think>\n<tool_call>g/"é{}</tool_call><tool_call>f{"x":2}</tool_call>',
            True,
        ),
        (TOOLS, "<think>a</think>", False),
        (TOOLS, "<think>a</think>b</think><tool_call>f{}</tool_call>", False),
        (TOOLS, "<tool_call>h{}</tool_call>", False),
        (TOOLS, '<tool_call>f{"x": "1"}</tool_call>', False),
        (Json({"type": "object"}), '{"a": [1, null],"b":"é"}', True),
        (Json({"type": "object"}), "[]", False),
        (Json({"type": "object"}), '{"a":  1}', False),
        (Json({"type": "array", "uniqueItems": True}, is_strict=False), "[1]", True),
        (Regex("a/b+"), "a/bb", True),
    ],
)
def test_a_reply_can_end_only_in_its_form_wherever_it_was_paused(
    tokenizer, constraint, text, expected
):
    [tokens] = tokenizer.encode_rendered([text])
    guide, is_allowed = guide_of(tokenizer, constraint), True
    for place, token in enumerate([*tokens, EOS]):
        if place % 9 == 4:
            rebuilt = guide_of(tokenizer, constraint, tokens[:place])
            assert (rebuilt.next_bitmap() == guide.next_bitmap()).all()
        if not (is_allowed := allows(guide, token)):
            break
        guide.accept([token])
    assert (is_allowed, guide.error) == (expected, None)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (Json({"type": "colour"}), "Invalid type: colour"),
        (Json({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Json({"enum": []}), "Unsatisfiable"),
        (Json({"minimum": float("nan")}), "cannot be written"),
        (Regex("("), "unclosed group"),
        (Text("\ud800"), "surrogates"),
        (OneOf(()), "no options"),
    ],
)
def test_a_bad_constraint_is_an_error_with_its_cause(tokenizer, constraint, cause):
    with pytest.raises(ConstraintError, match=cause):
        check_constraint(constraint)
    guide = guide_of(tokenizer, constraint)
    assert cause in guide.error
    assert allows(guide, 77)


def test_a_guide_that_loses_its_way_has_an_error_and_does_not_raise(tokenizer):
    guide = guide_of(tokenizer, Text("ab"))
    guide.accept(tokenizer.encode_rendered(["ax"])[0])
    assert guide.error
    assert allows(guide, 77)


def test_a_constraint_is_checked_without_torch():
    code = "import sys; from rollout.engines.constraints import *; check_constraint(Json({}))"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )


def test_a_launch_refuses_top_p_where_vllm_cannot_report_the_sets():
    draft = [
        f"{ROLLOUT}.name=vllm",
        f"+{ROLLOUT}.engine_kwargs.vllm.speculative_config={{method:ngram}}",
    ]
    assert not list(engine_problems(config_with(*draft), has_vllm=True))
    [problem] = engine_problems(config_with(*draft, f"{ROLLOUT}.top_p=0.9"), has_vllm=True)
    assert "speculative_config" in problem
