"""Tandem's stand-ins for verl's scorers, against the originals."""

import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.scorers import default_compute_score
from reward.verl_imports import MODULES, SCORES
from tests.support.peers import VERL, needs_peers

pytestmark = needs_peers


def both(module):
    return MODULES[f"{SCORES}.{module}"], runpy.run_path(
        str(VERL / "utils" / "reward_score" / f"{module}.py")
    )


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=8).map("".join)


@given(
    texts(
        "$",
        "x=",
        "1,000",
        " ",
        "a ",
        r"\text{m}",
        r"\frac",
        r"\sqrt",
        r"\boxed{",
        "}",
        "2",
        "km",
        r"^\circ",
        ".",
    )
)
def test_normalize_final_answer(text):
    ours, theirs = both("math_dapo")
    assert ours["normalize_final_answer"](text) == theirs["normalize_final_answer"](text)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "text", ["Answer: 7", "Answer: 8", r"\boxed{7}", r"\boxed{7.0}", r"\boxed{7}" + "." * 200, ""]
)
def test_dapo(text, strict):
    ours, theirs = both("math_dapo")
    assert ours["compute_score"](text, "7", strict) == theirs["compute_score"](
        text, "7", strict_box_verify=strict
    )


@given(st.lists(texts("The ", "Oslo", "oslo", ".", "Bergen", " "), max_size=12))
def test_search_r1(answers):
    ours, theirs = both("search_r1_like_qa_em")
    text = "".join(f"<answer>{answer}</answer>" for answer in answers)
    truth = {"target": ["Oslo", "Kristiania"]}
    assert default_compute_score("searchR1_nq", text, truth) == theirs["compute_score"](text, truth)
    assert ours["compute_score_subem"](text, truth) == theirs["compute_score_subem"](text, truth)
