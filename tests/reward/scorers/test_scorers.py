import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward.scorers import SCORERS, code, default_compute_score, gsm8k

PIECES = [
    "Action:",
    "Action Input:",
    "\\boxed{",
    "}",
    "{",
    "####",
    "Answer:",
    "<answer>",
    "</answer>",
    "</think>",
    "\n",
    "\\frac",
    *"120/=$%^ex,",
]


@given(
    st.text(),
    st.integers(-(10**9), 10**9),
    st.sampled_from(["{}", "{:,}", "${:,}", "{}.", "{}.00", "**{}**", "{} apples"]),
)
def test_gsm8k_reads_the_last_marked_number_however_it_is_written(reasoning, number, form):
    response = f"{reasoning}\n#### {form.format(number)}"
    assert gsm8k.compute_score(response, str(number)) == 1
    assert gsm8k.compute_score(response, number + 1) == 0


@pytest.mark.parametrize(
    ("answer", "truth", "right"),
    [
        (r"50\%", "50", True),
        (r"50\%", "0.5", True),
        (r"5\%", "0.5", False),
        ("5 million", "5", False),
        (r"5 \text{ million dollars}", "5,000,000", True),
        ("12 apples", 12, True),
        ("x=2=6", "6", False),
        (r"x = \frac{12}{2} = 6", "6", True),
        ("1e-7", 1e-07, True),
        ("0.333", r"\frac13", False),
        (r"\sqrt{8}", r"2\sqrt2", True),
        ("(1, 2)", "(2, 1)", False),
        ("7", ["6", r"\boxed{7}"], True),
    ],
)
def test_equivalence(answer, truth, right):
    assert default_compute_score("lighteval/MATH", f"So \\boxed{{{answer}}}.", truth) == right


@given(st.integers(-999, 999), st.integers(1, 99), st.integers(1, 9))
@settings(max_examples=15)
def test_a_fraction_equals_its_multiples_and_not_the_next_fraction(top, bottom, factor):
    answer = rf"\boxed{{\frac{{{top * factor}}}{{{bottom * factor}}}}}"
    scores = [
        default_compute_score("lighteval/MATH", answer, f"{t}/{bottom}") for t in (top, top + 1)
    ]
    assert scores == [1, 0]


@given(
    st.sampled_from(sorted(SCORERS.keys() - code.SOURCES)),
    st.lists(st.sampled_from(PIECES), max_size=12),
)
def test_no_response_makes_a_scorer_raise(source, pieces):
    truth = {"target": 2, "numbers": [1, 1]} if source == "countdown" else "2"
    truth = [{"Action": "f", "Action_Input": "{}"}] if source == "tooluse" else truth
    result = default_compute_score(source, "".join(pieces), truth)
    assert -1 <= (result["score"] if isinstance(result, dict) else result) <= 1


@pytest.mark.parametrize(
    "expression", ["9**9**9", "__import__('os').abort()", "9//9+9", "9/(9-9)", "(" * 99 + "9+9+9"]
)
def test_countdown_runs_nothing(expression):
    truth = {"target": 10, "numbers": [9, 9, 9]}
    assert default_compute_score("countdown", f"<answer>{expression}</answer>", truth) == 0.1
    assert default_compute_score("countdown", "<answer>9/9+9</answer>", truth) == 1


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("<answer>A</answer> no, <answer>\nB\n</answer>", 1),
        ("B", 0),
        ("<answer>B or C</answer>", 0),
    ],
)
def test_multiple_choice(response, score):
    assert default_compute_score("sciknoweval", response, "B")["score"] == score


@pytest.mark.parametrize(
    ("response", "feedback"),
    [
        (
            'Action: put\nAction Input: {"b": {"c": [1]}}\nAction: get\nAction Input:\n{"a": "}"}',
            "",
        ),
        (
            'Action: get\nAction Input: {"a": "}", "b": {"c": [1]}}',
            'The actions were ["get"], and should be ["get", "put"].',
        ),
        (
            "Action: get\nAction: put\nAction Input: {oops",
            'The inputs were {}, and should be {"a": "}", "b": {"c": [1]}}.',
        ),
    ],
)
def test_tool_use(response, feedback):
    calls = [
        {"Action": "get", "Action_Input": '{"a": "}"}'},
        {"Action": "put", "Action_Input": '{"b": {"c": [1]}}'},
    ]
    result = default_compute_score("tooluse", response, json.dumps(calls))
    assert (result["score"], result["feedback"]) == (float(not feedback), feedback)


@pytest.mark.parametrize(
    ("source", "response", "truth"),
    [
        ("math", "Answer: 17}+{5", "17"),
        ("default", "So $5 apples", "17 km"),
        ("searchR1_nq", "<answer>?</answer>", {"target": ["The The"]}),
        (
            "tooluse",
            'Action: f\nAction Input: {"a": 1}',
            [{"Action": "f", "Action_Input": '{"a": true}'}],
        ),
        (
            "tooluse",
            'Action: f\nAction Input: {"a": 1}\nAction Input: {"a": 2}',
            [{"Action": "f", "Action_Input": '{"a": 2}'}],
        ),
        pytest.param("default", "#### 1" + "$" * 200_000 + "x", "17", id="a run of dollar signs"),
    ],
)
def test_what_is_not_right_is_not_paid(source, response, truth):
    result = default_compute_score(source, response, truth)
    assert not (result["acc"] if isinstance(result, dict) else result)
