"""The ground truth decides how an answer is compared, and a wrong answer never scores."""

import string
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from reward.scorers import default_compute_score
from tests.support.launches import SHARED, read_lines

PAIRS = read_lines(Path(__file__).parents[2] / "reference" / "answer_pairs.jsonl")
FORMS = {"default": "Answer: {}", "lighteval/MATH": "So \\boxed{{{}}}.", "math_dapo": "Answer: {}"}
sources = st.sampled_from(sorted(FORMS))
words = st.text(string.ascii_lowercase, min_size=4, max_size=9)
numbers = st.integers(1, 10**30)


def is_paid(source, response, truth):
    result = default_compute_score(source, response, truth)
    return (result["score"] if isinstance(result, dict) else result) > 0


def is_right(source, answer, truth):
    return is_paid(source, FORMS[source].format(answer), truth)


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: f"{pair['response']} for {pair['truth']}")
def test_the_labelled_pairs(pair):
    assert is_paid(pair["data_source"], pair["response"], pair["truth"]) == pair["right"]


def cases(table):
    """Read lines of `answer == truth` and `answer != truth`."""
    lines = filter(None, map(str.strip, table.splitlines()))
    return [(*line.replace(" != ", " == ").split(" == "), " == " in line) for line in lines]


@pytest.mark.parametrize("source", ["default", "lighteval/MATH"])
@pytest.mark.parametrize(
    ("answer", "truth", "right"),
    cases(r"""
        5 kilometres == 5 km
        5km == 5 km
        5 \text{ cm}^2 == 5 square centimeters
        5 cm^2 != 5 cm^3
        5 cm != 5 cm^2
        60 mph == 60 miles per hour
        60 miles != 60 mph
        5 m/s != 5 km/h
        5 mW != 5 MW
        18 dollars == \$18
        18 cents != $18
        €18 != $18
        $18.00 == 18
        -$5 == -5
        90 degrees == 90^\circ
        90°F != 90°C
        90 radians != 90^\circ
        50 percent == 50%
        50% == 1/2
        50 km != 50%
        5 apples != 5 pears
        1 box == 1 boxes
        5 m == 5
        5 == 5 hours
        5 million != 5
        5 Million == 5000000
        $5 million == 5,000,000
        5 billion dollars != 5 million dollars
        5k != 5
        2 thirds != 2
        5 squared != 5
        2t != 2
        2 x != 2
        3i != 3
        2\pi != 2
        2\pi \text{ cm} == 2\pi
        not 5 != 5
        5 \text{ is wrong} != 5
        5 or 6 != 5
        5, 6 != 5
        5 to 6 != 5
        1 1/2 == 1.5
        1\frac{1}{2} == 3/2
        1.5 \times 10^{-20} == 1.5e-20
        1.5 \times 10^{-20} != 2.5 \times 10^{-20}
        1.1\sqrt{2} == \frac{11\sqrt2}{10}
        0.00000000000000000001\pi != 0.00000000000000000002\pi
        2^{10} == 1024
        10^{100}+1 != 10^{100}
        \frac{x}{2^{99}} != \frac{x}{2^{98}}
        3.141592653589793 != \pi
        1\,000 == 1000
        3 != 3 April
        3 april == 3 April
        3 != 3 p.m.
        3 PM == 3 \text{ p.m.}
        12 != 12 Angry Men
        2021 != 2024-01-02
        2024-01-02 != 2021
        01/02/2024 != 02/01/2024
        2:10 != 1:05
        1.2.3 != 1.3.2
        B1A2 != A1B2
        OH2 != H2O
        BA != AB
        on != no
        No == no
        \text{Yes} == yes
        (B) == B
        \text{(B)} == B
        B == \text{(B)}
        b != c
        **Paris** == Paris
        York New != New York
        the rapist != therapist
        Paul-Jean != Jean-Paul
        C != C++
        京东 != 东京
        France, Paris != Paris, France
        red and green == red, green
        red != red and green
        x = 5 cm == 5 cm
        y = 5 != x = 5
        5 == x = 5
        1 + 2x == 2x+1
        2x - y + 1 = 0 == y = 2x+1
        \sin x \cos x == \frac{\sin(2x)}{2}
        by + ax == ax+by
        (1, 2) != (2, 1)
        (1, 2] != (1, 2)
        (0.5, 2) == (\frac12, 2)
        1, 2 == (1, 2)
        2, 1 != (1, 2)
        1 != (1, 2)
        1, 2 != 1, 1, 2
        2, 1 == \{1, 2\}
        y = 2, x = 1 == x = 1, y = 2
        x = 2, y = 1 != x = 1, y = 2
        2, 1 != x = 1, y = 2
        x \in (1, 2) == (1, 2)
        (-\infty, 1) \cup (2, \infty) == (2,\infty)\cup(-\infty,1)
        (-\infty, 1) != (2,\infty)\cup(-\infty,1)
        1+\sqrt2, 1-\sqrt2 == 1 \pm \sqrt{2}
        \pm 3 == 3, -3
        3 != \pm 3
        \pm 3 != 3
        101 == 101_2
        101_{2} == 101_2
        \begin{pmatrix} 0.5 \\ 2 \end{pmatrix} == \begin{pmatrix} 1/2 \\ 2 \end{pmatrix}
        \begin{pmatrix} 2 \\ 1 \end{pmatrix} != \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    """),
)
def test_each_sort_of_answer(source, answer, truth, right):
    assert is_right(source, answer, truth) == right


@pytest.mark.parametrize(
    ("answer", "truth"),
    [("ba", "ab"), ("zyx", "xyz"), ("33", "033"), ("x = -5 or x = 3", "3, -5"), ("2:4", "1:2")],
)
def test_what_is_equal_only_in_maths(answer, truth):
    assert is_right("lighteval/MATH", answer, truth) and not is_right("default", answer, truth)


@pytest.mark.parametrize(
    ("response", "truth", "right"),
    cases(r"""
        12 + 7 = 19. == 19
        12+7=19 == 19
        It is **19**! == 19
        She has 19 apples in her basket. == 19
        So (19) it is. == 19
        12+7 != 19
        12+7 != 7
        10-5 != -5
        So it is 2^5 != 5
        So it is 1e5 != 5
        So it is sqrt(5) != 5
        So it is $\sqrt{5}$ != 5
        So it is $\frac{3}{4}$ != 4
        So it is $\frac{3}{4}$. == 0.75
        So it is 1 1/2 != 1/2
        So it is 5 million != 5
        So it is 5k != 5
        So it is $5\pi$ != 5
        So it is 4 or 5 != 5
        It is not 5 != 5
        It is at 3:05 != 5
        It is on 2024-01-05 != 5
        So it is 5 hours in all != 5 minutes
        So it takes 5 minutes to walk there. == 5 minutes
        So it is 5 miles per hour. != 5 miles
        So it is 50% of them == 0.5
        #### 5 km != 5 m
        #### 5 million != 5
        #### 18 (eighteen) == 18
        #### Paris == Paris
        <answer>x < 3</answer> == x<3
    """),
)
def test_an_answer_in_prose(response, truth, right):
    assert is_paid("default", response, truth) == right


@given(
    sources,
    st.lists(words, min_size=1, max_size=3).map(" ".join),
    st.randoms(use_true_random=False),
)
def test_an_anagram_never_scores(source, truth, random):
    anagram = "".join(random.sample(truth, len(truth)))
    assume(anagram.split() != truth.split() and truth not in string.ascii_lowercase)
    assert is_right(source, truth, truth) and not is_right(source, anagram, truth)


@given(
    sources,
    numbers,
    st.permutations(
        [
            "m",
            "km",
            "cm",
            "kg",
            "g",
            "hours",
            "minutes",
            "apples",
            "pears",
            "dollars",
            "%",
            "L",
            "mph",
        ]
    ),
    st.sampled_from(["{} {}", r"{} \text{{ {}}}"]),
)
def test_another_unit_never_scores(source, number, units, form):
    truth, other = (form.format(number, unit) for unit in units[:2])
    assert is_right(source, truth, truth) and not is_right(source, other, truth)


@given(
    sources,
    numbers,
    st.data(),
    st.sampled_from(["{}", "0.{}", "{} km", r"\frac{{1}}{{{}}}", "{}x+1", "(1, {})"]),
)
def test_another_digit_never_scores(source, number, data, form):
    digits = list(str(number))
    digits[data.draw(st.integers(0, len(digits) - 1))] = data.draw(st.sampled_from("123456789"))
    assume("".join(digits) != str(number))
    assert not is_right(source, form.format("".join(digits)), form.format(number))


@given(
    sources,
    st.lists(words | numbers.map(str), min_size=2, max_size=4),
    st.sampled_from([", ", " and ", "; "]),
)
def test_half_of_an_answer_never_scores(source, parts, separator):
    for truth in (separator.join(parts), " and ".join(rf"$\boxed{{{part}}}$" for part in parts)):
        assume(len(set(parts)) == len(parts))
        assert is_right(source, separator.join(parts), truth)
        assert not any(
            is_right(source, separator.join(half), truth) for half in (parts[1:], parts[:-1])
        )


@pytest.mark.skipif(not (SHARED / "data/gsm8k").exists(), reason="GSM8K is not here")
@pytest.mark.parametrize("source", ["openai/gsm8k", "default"])
def test_each_gsm8k_solution_scores_against_its_own_truth_alone(source):
    solutions = [row["answer"] for row in read_lines(SHARED / "data/gsm8k/train.jsonl")]
    truths = [solution.rpartition("#### ")[2].replace(",", "") for solution in solutions]
    assert len(solutions) == 7473
    for solution, truth, other in zip(solutions, truths, truths[1:] + truths[:1], strict=True):
        assert is_paid(source, solution, truth), solution
        assert is_paid(source, solution, other) == (other == truth), solution


@pytest.mark.parametrize(
    "answer", ["5 million", "5k", "5 000", "5:30", "5½", "5 and a half", "\N{MINUS SIGN}5", "5^2"]
)
def test_gsm8k_does_not_pay_for_the_start_of_another_number(answer):
    assert not is_paid("openai/gsm8k", f"#### {answer}", "5")


def test_tool_use_does_not_pay_for_inputs_in_the_wrong_call():
    truth = [
        {"Action": "get", "Action_Input": '{"a": 1}'},
        {"Action": "put", "Action_Input": '{"a": 2}'},
    ]
    response = 'Action: get\nAction Input: {{"a": {}}}\nAction: put\nAction Input: {{"a": 2}}'
    assert [is_paid("tooluse", response.format(first), truth) for first in (1, 9)] == [True, False]
