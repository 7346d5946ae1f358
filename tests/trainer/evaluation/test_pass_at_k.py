import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.evaluation.pass_at_k import pass_at_k, sizes_of_k


@given(
    st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1, max_size=9),
    st.integers(1, 6),
)
def test_it_is_the_share_of_all_subsets_that_hold_a_right_sample(prompts, k):
    found = pass_at_k(np.sum(prompts, axis=1), 6, k)
    subsets = [any(subset) for samples in prompts for subset in itertools.combinations(samples, k)]
    assert found.value == pytest.approx(np.mean(subsets))
    assert 0 <= found.low <= found.value <= found.high <= 1
    assert found.high - found.low > 0.1, "nine prompts never give certainty"


@pytest.mark.parametrize(
    ("right", "prompts", "low", "high"), [(50, 100, 0.4038, 0.5962), (0, 20, 0, 0.1611)]
)
def test_one_sample_a_prompt_gives_wilsons_interval(right, prompts, low, high):
    assert pass_at_k((np.arange(prompts) < right) * 1, 1, 1)[1:] == pytest.approx(
        (low, high), abs=1e-4
    )


@pytest.mark.parametrize("k", [1, 4, 16])
def test_the_interval_holds_the_truth_19_times_in_20(k):
    """On 30 prompts, as AIME has, that differ widely in difficulty."""
    random = np.random.default_rng(0)
    truth = np.mean(1 - (1 - random.beta(0.4, 0.8, 10**6)) ** k)
    intervals = [
        pass_at_k(random.binomial(16, random.beta(0.4, 0.8, 30)), 16, k) for _ in range(2000)
    ]
    assert 0.93 < np.mean([one.low <= truth <= one.high for one in intervals]) < 0.98


def test_k_doubles_up_to_n():
    assert [sizes_of_k(n) for n in (1, 2, 6, 8)] == [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8]]
