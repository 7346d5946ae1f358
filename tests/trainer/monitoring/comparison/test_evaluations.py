"""Two evaluations on the same prompts."""

import math

import numpy as np
import pytest

from config.errors import UserError
from tests.support.comparisons import write_evaluation
from tests.support.launches import ROLLOUT
from trainer.monitoring.comparison.compare import Comparison
from trainer.monitoring.comparison.interval import paired_difference


# The quantiles are those of scipy.stats.t.ppf(0.975, prompts + 1).
@pytest.mark.parametrize(
    ("rose", "fell", "prompts", "t"), [(9, 2, 50, 2.00758), (0, 0, 29, 2.04227), (1, 0, 9, 2.22814)]
)
def test_with_one_sample_the_interval_is_bonett_and_prices(rose, fell, prompts, t):
    up, down = (rose + 1) / (prompts + 2), (fell + 1) / (prompts + 2)
    width = t * math.sqrt((up + down - (up - down) ** 2) / (prompts + 2))
    found = paired_difference([1] * rose + [-1] * fell + [0] * (prompts - rose - fell))
    expected = (rose - fell) / prompts, up - down - width, up - down + width
    assert found == pytest.approx(expected, abs=1e-4)


def test_few_prompts_decide_nothing_and_the_interval_stays_possible():
    assert [paired_difference([1] * n).sign for n in (1, 2, 3, 4, 8)] == [0, 0, 0, 0, 1]
    assert paired_difference([1] * 8).high == 1 and paired_difference([-1]).low == -1


@pytest.mark.parametrize(
    ("prompts", "samples", "changed"), [(5, 1, 0.5), (30, 16, 0.1), (100, 4, 1.0)]
)
def test_the_interval_covers_the_true_difference(prompts, samples, changed):
    random, shape = np.random.default_rng(0), (600, prompts)
    before = random.beta(0.3, 0.3, shape)
    after = np.where(random.random(shape) < changed, random.beta(0.8, 0.2, shape), before)
    differences = (random.binomial(samples, after) - random.binomial(samples, before)) / samples
    intervals = map(paired_difference, differences.tolist())
    covered = np.mean([low <= 0.3 * changed <= high for _, low, high in intervals])
    assert covered >= 0.93 and (prompts < 100 or covered < 0.98)


def test_prompts_are_matched_by_content_and_the_changed_ones_are_shown(tmp_path):
    old = [("sums", f"{n}+1", n + 1, [0, n < 2]) for n in range(12)]
    new = [("sums", f"{n}+1", n + 1, [int(n > 0)] * 2) for n in range(14)][::-1]
    old += [("words", "<b>Spell", "a", [0.2, 0.4]), ("gone", "Old", None, [1, 1])]
    new += [("words", "<b>Spell", "corrected", [0.1, 0.1])]
    write_evaluation(tmp_path / "a", old)
    write_evaluation(tmp_path / "b", new, f"{ROLLOUT}.val_kwargs.temperature=0.7", code="2")
    comparison = Comparison.of([tmp_path])
    [pair] = comparison.pairs
    sums = pair.sources["sums"]
    assert sums.accuracy[:2] == pytest.approx((1 / 12, 11 / 12)) and not sums.score
    assert (len(sums.rose), len(sums.fell), sums.matches.only_after) == (11, 1, 2)
    assert pair.sources["words"].score.difference.value == pytest.approx(-0.2)
    assert len(pair.total.matches.pairs) == 13 and not pair.sources["gone"].accuracy
    printed, page = "\n".join(comparison.headlines()), comparison.section()
    assert (
        "accuracy 8.3% -> 91.7%, +83.3 points" in printed and f"{pair.after} is better" in printed
    )
    for warning in ("sampled differently", "code differs", "1 prompt(s) are only", "ground truth."):
        assert warning in printed and warning in page
    assert "a says True to 0+1" in page and "b says 0 to 0+1" in page and "<b>Spell" not in page


def test_a_repeated_row_counts_once(tmp_path):
    write_evaluation(tmp_path / "a", [("test", f"Q{n}", n, [0]) for n in range(2)] * 32)
    write_evaluation(tmp_path / "b", [("renamed", f"Q{n}", n, [1]) for n in range(2)] * 32)
    [pair] = Comparison.of([tmp_path]).pairs
    assert pair.sources["test -> renamed"].accuracy.difference == paired_difference([1, 1])
    assert pair.warnings == ["2 prompt(s) stand in several rows, and each counts once."]


def test_an_evaluation_that_is_cut_short_is_refused(tmp_path):
    folder = write_evaluation(tmp_path / "a", [("sums", "1+1", 2, [0, 1])])
    assert Comparison.of([folder]).headlines() == ["a, sums: accuracy 50.0% (0.0% to 100.0%)"]
    samples = folder / "samples.jsonl"
    samples.write_text(samples.read_text().partition("\n")[0])
    with pytest.raises(UserError, match="has 1 of 2 samples"):
        Comparison.of([folder])
    (folder / "results.json").unlink()
    with pytest.raises(UserError, match="has not finished"):
        Comparison.of([folder])
