"""Evaluations of every format are compared, and a stored record of a run's code is read."""

import itertools
from pathlib import Path

import pytest

from trainer.monitoring.comparison.compare import Comparison

FOLDER = Path(__file__).parent / "comparisons_1"
EVALUATIONS = sorted(FOLDER.glob("evaluation_*"))


@pytest.mark.parametrize(
    "folders",
    [*itertools.combinations(EVALUATIONS, 2)],
    ids=lambda pair: pair[0].name + pair[1].name,
)
def test_evaluations_of_two_formats_share_their_prompts(folders):
    comparison = Comparison.of([*folders])
    [pair] = comparison.pairs
    stored = [one.results["default"]["metrics"] for one in comparison.evaluations.values()]
    assert len(pair.sources["default"].matches.pairs) == 4
    assert [*pair.sources["default"].accuracy[:2]] == [one["accuracy"]["value"] for one in stored]
    is_recorded = all((folder / "provenance.json").exists() for folder in folders)
    assert ("if the reward was the same" in comparison.section()) != is_recorded


def test_a_resumed_run_shows_both_of_its_rewards():
    comparison = Comparison.of([FOLDER / "resumed"])
    assert comparison.headlines() == [
        "After step 1, resumed has changed: code (reward.py); trainer.total_training_steps."
    ]
    assert all(f"solution_str) / {divisor}" in comparison.section() for divisor in (2, 4))
