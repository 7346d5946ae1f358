"""reasoning-gym's tasks, from `tandem prepare` to their own scorers."""

import inspect
import json
import re

import pyarrow.parquet as pq
import pytest

from config.errors import UserError
from reward.scorers import default_compute_score
from reward.scorers.gym_tasks import EVALUATED_ANSWERS
from trainer import prepare
from trainer.data.gym_tasks import gym_rows


def score(row, response):
    return default_compute_score(row["data_source"], response, row["reward_model"]["ground_truth"])


def right_answer(row):
    return json.loads(row["reward_model"]["ground_truth"])["entry"]["answer"]


def test_prepare_builds_tasks_that_their_scorers_score(tmp_path):
    tasks = [
        "--task",
        "countdown",
        "--task",
        "chain_sum:{min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 1}",
    ]
    prepare.main(["reasoning-gym", *tasks, "--size", "60", "--out", str(tmp_path)])
    train, test = (
        pq.read_table(tmp_path / f"{split}.parquet").to_pylist() for split in ("train", "test")
    )
    questions = [row["prompt"][0]["content"] for row in (*train, *test)]
    assert len(set(questions)) == len(questions) < 120
    found = {row["data_source"] for row in test}
    assert found == {"reasoning_gym/countdown", "reasoning_gym/chain_sum"}
    for row in test:
        answer = f"<answer>{right_answer(row)}</answer>"
        assert score(row, f"<answer>0</answer> or rather {answer}") == {"score": 1, "acc": 1}
        for wrong in ("<answer>123456</answer>", f"<think>{answer}</think>No.", right_answer(row)):
            assert score(row, wrong)["acc"] == 0


@pytest.mark.parametrize("task", EVALUATED_ANSWERS)
def test_an_answer_is_never_run_as_a_program(task, tmp_path):
    rows = gym_rows([task], 6)["train"]
    for row in rows:
        # An unsolved integral would be a way to cheat.
        if right_answer(row) and "Integral" not in right_answer(row):
            assert score(row, f"<answer>{right_answer(row)}</answer>")["acc"] == 1
    assert score(rows[0], f"<answer>open('{tmp_path}/ran', 'w')</answer>")["score"] == 0
    assert not (tmp_path / "ran").exists()


def test_every_scorer_that_runs_an_answer_is_known():
    from reasoning_gym.factory import DATASETS

    sources = {name: inspect.getsource(kind.score_answer) for name, (kind, _) in DATASETS.items()}
    found = {
        name
        for name, source in sources.items()
        if re.search(r"\b(eval|exec|parse_expr|sympify)\(answer", source)
    }
    assert found == set(EVALUATED_ANSWERS)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("chain_sun", "Did you mean chain_sum"),
        ("chain_sum:{terms: 1}", "unexpected keyword"),
        ("chain_sum:{", "options"),
    ],
)
def test_a_task_that_does_not_exist(task, cause):
    with pytest.raises(UserError, match=cause):
        gym_rows([task], 5)


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        ("spiral_matrix", "[oracle_answer]"),
        ("puzzle24", "6 * 4 * 1 * 1"),
        ("countdown", "9**9**9**9"),
    ],
)
def test_an_answer_cannot_read_the_right_one_change_the_puzzle_or_hang(task, answer, monkeypatch):
    monkeypatch.setattr("reward.scorers.gym_tasks.TIMEOUT_S", 0.2)
    assert score(gym_rows([task], 6)["train"][0], f"<answer>{answer}</answer>")["score"] <= 0.01
