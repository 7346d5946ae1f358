"""The figures of validation, on scores whose right values are known."""

import numpy as np
import pytest

from config.schema import RewardConfig
from rollout.batch import Batch, objects
from trainer.evaluation.pass_at_k import are_right
from trainer.evaluation.validation import validation_metrics


def metrics_of(sources, scores, lowest=None, **fields):
    n = len(scores) // len(sources)
    batch = Batch.of_rows([([row // n], [0]) for row in range(len(scores))])
    extras = {name: objects(values) for name, values in ({"score": scores} | fields).items()}
    batch = batch.with_columns(scores=np.array(scores, float), extras=extras)
    return validation_metrics(
        batch, list(sources), n, are_right(batch, RewardConfig()), {} if lowest is None else lowest
    )


def test_pass_at_k_is_exact():
    scores = [1, 0, 0, 0] * 3 + [0] * 8
    metrics = metrics_of("aaaaa", scores, acc=scores)
    names = (
        "val-core/a/acc/pass@4",
        "val-aux/a/acc/pass@2",
        "val-aux/a/acc/pass@1",
        "val-aux/a/acc/all@4",
    )
    assert [metrics[name] for name in names] == pytest.approx([0.6, 0.3, 0.15, 0])


def test_no_answer_does_not_win_a_vote_and_a_prompt_without_any_has_lost():
    scores = [1, 0, 0, 0] + [0] * 4
    metrics = metrics_of("aa", scores, acc=scores, pred=["7"] + [None] * 7)
    assert metrics["val-core/a/acc/maj@4/mean"] == metrics["val-core/a/acc/best@4/mean"] > 0.3


def test_a_failure_counts_in_every_figure_of_its_own_source():
    metrics = metrics_of(
        "aabbc",
        [1, np.nan, 2, 0, 0],
        acc=[1, None, None, None, None],
        words=[8, None, None, None, None],
        failure_kind=[None, "infrastructure", None, "policy", "policy"],
    )
    expected = {
        "core/a/acc": 0.5,
        "aux/a/words": 4,
        "core/b/reward": 1,
        "core/c/acc": 0,
        "core/c/reward": 0,
    }
    assert {name: metrics[f"val-{name}/mean@1"] for name in expected} == expected
    assert not [name for name in metrics if "/b/acc" in name]


def test_crashing_in_place_of_a_negative_score_does_not_improve_validation():
    lowest, name = {}, "val-core/a/acc/mean@1"
    assert metrics_of("aaaa", [1, -1, -1, -1], lowest, acc=[1, -1, -1, -1])[name] == -0.5
    crashed = metrics_of(
        "aaaa", [1, 0, 0, 0], lowest, acc=[1, 0, 0, 0], failure_kind=[None, *["policy"] * 3]
    )
    assert crashed[name] == -0.5
