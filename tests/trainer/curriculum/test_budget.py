"""The rollout budget fills batches as dynamic sampling does, for fewer tokens."""

import json
from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.groups import Groups
from tests.support.counting import InstantRewards, Rows
from tests.support.launches import ROLLOUT, job_of, letter_task, read_metrics, resumed_copy, series
from tests.trainer.episodes.test_scheduler import (
    BASE,
    LENGTHS,
    MODES,
    SPEEDS,
    assert_whole,
    steps_of,
)
from trainer import report
from trainer.curriculum.prompt_memory import ROW, PromptMemory
from trainer.run.launch import launch

BUDGET = {"algorithm.rollout_budget.enable": True}
DYNAMIC = {"algorithm.filter_groups.enable": True}
SIZES = {
    f"{ROLLOUT}.n": 8,
    "data.train_batch_size": 8,
    "data.gen_batch_size": 8,
    "trainer.total_epochs": 1000,
}


@pytest.fixture
def run(monkeypatch):
    """Give a function that trains on rows with these chances, and counts each row's responses."""

    def steps(chances, count, values, scale=lambda success: float(success)):
        random, responses = np.random.default_rng(0), Counter()

        def submit(pool, samples):
            futures = [Future() for _ in samples]
            for sample, future in zip(samples, futures, strict=True):
                responses[row := sample["ground_truth"]] += 1
                future.set_result({"score": scale(random.random() < chances[row])})
            return futures

        monkeypatch.setattr(InstantRewards, "submit", submit)
        config = BASE.with_values(SIZES | {"trainer.total_training_steps": count} | values)
        return list(
            steps_of([config], Rows((1, row) for row in range(len(chances))), [9])
        ), responses

    return steps


def mixed(rows):
    """Three fifths are hopeless and one fifth is solved."""
    return np.resize([0, 0, 0, 1, 0.4], rows)


@pytest.mark.parametrize(
    ("rows", "most"), [(4000, 0.75), (120, 0.5)], ids=["first epoch", "many epochs"]
)
def test_full_batches_with_signal_for_fewer_responses_than_dynamic_sampling(run, rows, most):
    (steps, responses), (_, dynamic) = (
        run(mixed(rows), 40, values) for values in (BUDGET, DYNAMIC)
    )
    for batch, _ in steps:
        assert len(batch) == 64
        assert (Groups(batch).size == 8).all()
        assert Groups(batch).differ(batch.scores).all()
    assert responses.total() < most * dynamic.total()
    assert sum(meter["rollout_budget/generated_tokens"] for _, meter in steps) == responses.total()
    reported = np.mean([meter["critic/score/mean"] for _, meter in steps])
    assert reported == pytest.approx(mixed(rows).mean(), abs=0.02)
    assert np.mean([meter["rollout_budget/trained_score"] for _, meter in steps]) > reported + 0.1


def test_no_prompt_is_given_up_and_the_hopeless_ones_are_counted(run):
    _, early = run(mixed(40), 20, BUDGET)
    steps, late = run(mixed(40), 100, BUDGET)
    assert all(late[row] > early[row] for row in range(40))
    assert max(late[row] for row in np.flatnonzero(mixed(40) != 0.4)) < late[4] / 10
    assert steps[-1][1]["rollout_budget/never_solved"] == 24


def test_other_scores_than_0_and_1_give_the_same_choices(run):
    assert (
        run(mixed(100), 10, BUDGET)[1]
        == run(mixed(100), 10, BUDGET, lambda success: 2.5 if success else -0.75)[1]
    )


def test_where_nearly_every_group_has_signal_it_samples_what_a_plain_run_does(run):
    steps, responses = run(np.full(400, 0.5), 30, BUDGET)
    assert responses.total() < 1.03 * 30 * 64
    assert np.mean([meter["train/num_gen_batches"] for _, meter in steps]) < 1.2


@settings(max_examples=40)
@given(
    st.lists(st.tuples(LENGTHS, st.booleans()), min_size=6, max_size=20),
    MODES,
    SPEEDS,
    st.sets(st.integers(1, 4)),
)
def test_every_mode_trains_whole_groups_once_and_in_time(pairs, mode, speeds, resumes):
    values = {"data.train_batch_size": 2, f"{ROLLOUT}.n": 6, "trainer.total_epochs": 3}
    config = BASE.with_values(BUDGET | values | mode)
    rows = Rows([(3, True), (1, True), *pairs, (2, True)])
    steps = list(steps_of([config], rows, speeds, resumes))
    trained = [prompt for batch, _ in steps for prompt in batch.prompts.values()]
    assert len({prompt.group_id for prompt in trained}) == len(trained)
    assert all(rows[prompt.row].ground_truth for prompt in trained) and not steps[-1][1]["buffered"]
    for version, (batch, _) in enumerate(steps):
        assert_whole(batch, rows)
        assert (Groups(batch).size == 6).all()
        assert version - batch.weight_versions.min() <= config.mode.max_staleness


def test_old_results_count_less_and_a_row_takes_ten_bytes():
    memory = PromptMemory(np.zeros(1, ROW), half_life=10)
    memory.record(0, 1, np.zeros(8))
    memory.record(0, 11, np.zeros(2))
    assert memory.recall(0, 11) == (0, 6, False)
    assert memory.recall(0, 21).alike == 3
    assert ROW.itemsize == 10
    memory.record(0, 21, np.ones(2))
    assert memory.recall(0, 21) == (1, 2, False)


REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return float(extra_info["index"] % 4 == 0 and sum(map(ord, solution_str)) % 2)
"""


@pytest.mark.parametrize("has_agent", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_resumes_exactly_and_reports_what_it_saved(tmp_path, tiny_model, messages, has_agent):
    line = [*letter_task(tmp_path, tiny_model(), REWARD), "algorithm.rollout_budget.enable=true"]
    line += ["data.train_batch_size=3", "trainer.total_training_steps=6", "trainer.save_freq=3"]
    if has_agent:
        (tmp_path / "agent.py").write_text("async def run(row, talk):\n    await talk.generate()\n")
        line.append(f"{ROLLOUT}.agent.path={tmp_path}/agent.py")
    launch(job_of(*line))
    metrics, resumed = read_metrics(tmp_path), resumed_copy(line, tmp_path, 3)
    for name in (
        "actor/grad_norm",
        "critic/score/mean",
        "rollout_budget/saved_tokens",
        "rollout_budget/never_solved",
    ):
        assert series(resumed, name)[-3:] == pytest.approx(series(metrics, name)[-3:], rel=1e-5)
    assert sum(series(metrics, "rollout_budget/skipped_prompts")) > 0
    listed = json.loads((tmp_path / "run/never_solved.json").read_text())["rows"]
    assert listed
    assert all(
        entry["row"] % 4 and entry["prompt"].startswith(f"Say {entry['row']}") for entry in listed
    )
    report.main([str(tmp_path / "run")])
    for text in (messages.text, (tmp_path / "run/report.html").read_text()):
        assert f"saved about {sum(series(metrics, 'rollout_budget/saved_tokens')):,}" in text
