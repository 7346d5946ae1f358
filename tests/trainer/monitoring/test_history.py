"""The lines that end a run's output."""

import math

import pytest

from tests.support.runs import write_run
from trainer.monitoring.history import History, summary


@pytest.mark.parametrize(
    ("norms", "is_said"),
    [([0, 0, 0], True), ([0, 1e-9, 0], False), ([math.nan, 0.5], False), ([], False)],
)
def test_a_run_without_any_gradient_says_that_it_has_learnt_nothing(tmp_path, norms, is_said):
    write_run(tmp_path, {step: {"actor/grad_norm": norm} for step, norm in enumerate(norms, 1)})
    printed = "\n".join(summary(History.of(tmp_path), tmp_path))
    assert ("learnt nothing" in printed) == is_said
