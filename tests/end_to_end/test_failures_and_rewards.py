"""Whole runs with agents and rewards that fail, and policies that would set their own score."""

import inspect
import json
import socket
from collections import defaultdict

import numpy as np
import pytest

from config.errors import StopError
from tests.support import crashing_agent
from tests.support.launches import (
    ACTOR,
    ROLLOUT,
    letter_task,
    read_lines,
    read_metrics,
    series,
    train,
    write_parquet,
)
from tests.support.models import stopping_often
from trainer import evaluate

AGENT = """
import contextlib, os, pathlib, tandem

def run(row, conversation):
    does = row["extra_info"]["does"]
    marker = pathlib.Path(__file__).with_name("has_failed")
    if does == "never_starts":
        raise OSError("no image")
    if does == "never_asks":
        conversation.add("assistant", "An expert's answer.")
        return 1
    conversation.generate(max_tokens=2)
    if does == "recovers":
        with contextlib.suppress(FileExistsError):  # Only the first of two at once may fail.
            marker.touch(exist_ok=False)
            raise tandem.InfrastructureError("The sandbox has restarted.")
    if does == "is_down":
        raise tandem.InfrastructureError("The sandbox is down.")
    if does == "raises":
        conversation.add_reward(5)
        raise ConnectionRefusedError("the host that the model named")
    if does == "crashes":
        os._exit(3)
    if does == "wins_a_turn":
        conversation.add_reward(1)
        return 0
    while does == "stalls":
        conversation.generate()
    return -1 if does == "loses" else 1
"""
LOSS, OUTAGE = (-1, "policy"), (None, "infrastructure")
EXPECTED = {
    "wins": (1, None),
    "loses": (-1, None),
    "wins_a_turn": (1, None),
    "recovers": (1, None),
    "raises": LOSS,
    "crashes": LOSS,
    "stalls": LOSS,
    "is_down": OUTAGE,
    "never_starts": OUTAGE,
    "never_asks": (None, "unsampled"),
}


def task(folder, model, behaviours, *options):
    line = letter_task(folder, model)
    rows = [
        {"prompt": f"Say {n}", "does": does, "data_source": does, "answer": "1"}
        for n, does in enumerate(behaviours)
    ]
    write_parquet(folder / "train.parquet", rows)
    write_parquet(folder / "val.parquet", [row | {"data_source": "all"} for row in rows])
    sizes = (
        f"data={{train_batch_size:{len(rows)},answer_key:answer}}",
        f"{ROLLOUT}.n=2",
        "trainer.total_training_steps=1",
    )
    return [
        *line,
        *sizes,
        "reward.retry_wait_s=0.01",
        f"trainer.rollout_data_dir={folder}/dumps",
        *options,
    ]


def with_agent(folder, source=AGENT):
    (folder / "agent.py").write_text(source)
    return f"{ROLLOUT}.agent={{path:{folder}/agent.py,max_processes:2}}"


def dumped(folder, step, *names):
    found = defaultdict(set)
    for row in read_lines(folder / "dumps" / f"{step}.jsonl"):
        found[row["data_source"]].add(tuple(row.get(name) for name in names))
    return found


def test_each_way_in_which_an_agent_can_end(tmp_path, tiny_model, messages):
    line = task(
        tmp_path, tiny_model(), EXPECTED, with_agent(tmp_path), "custom_reward_function.path=null"
    )
    train(*line, "trainer={val_before_train:false,test_freq:1}", f"{ROLLOUT}.val_kwargs.n=2")
    outcomes = dumped(tmp_path, 1, "score", "failure_kind")
    assert outcomes == {does: {outcome} for does, outcome in EXPECTED.items()}
    assert dumped(tmp_path, 1, "acc")["wins_a_turn"] == {(1,)}
    step = read_metrics(tmp_path)[1]
    counts = [
        step[f"reward/{name}"]
        for name in ("policy_failures", "infrastructure_failures", "unsampled_episodes")
    ]
    assert counts == [6, 4, 2]
    assert step["agent/retries"] == 4 * 3 + 1
    assert step["critic/score/mean"] == pytest.approx(-1 / 7)
    # Of the nine rows that the model was to play, three are won.
    assert step["val-core/all/acc/pass@2"] == pytest.approx(3 / 9)
    assert step["val-core/all/acc/mean@2"] == pytest.approx((3 - 6) / 9)
    for text in ("the host that the model named", "The sandbox is down", "caches responses"):
        assert sum(text in line for line in messages.messages) == 1


def test_validation_and_evaluation_count_a_crash_as_wrong(tmp_path, tiny_model):
    behaviours = ["wins", "raises", "wins", "is_down", "never_asks"]
    line = task(
        tmp_path, tiny_model(), behaviours, with_agent(tmp_path), "custom_reward_function.path=null"
    )
    train(*line, "trainer.val_only=true", "reward.failure_score=9")
    metrics = read_metrics(tmp_path)[0]
    assert metrics["val-core/all/acc/mean@1"] == metrics["val-aux/all/reward/mean@1"] == 0.5
    evaluate.main([*line, "--out", str(tmp_path / "out")])
    results = json.loads((tmp_path / "out/results.json").read_text())["sources"]["all"]
    assert (results["metrics"]["accuracy"]["value"], results["failed_samples"]) == (0.5, 2)


def test_losses_never_stop_a_run_and_outages_do(tmp_path, tiny_model):
    options = with_agent(tmp_path), "custom_reward_function.path=null", "data.val_files=null"
    train(*task(tmp_path, tiny_model(), ["raises"] * 2, *options))
    assert series(read_metrics(tmp_path), "reward/policy_failures") == [4]
    line = task(tmp_path, tiny_model(), ["is_down"] * 2, *options, "trainer.resume_mode=disable")
    with pytest.raises(StopError, match=r"agent failed on 4 of 4 episodes.*The sandbox is down"):
        train(*line)


def test_a_named_function_is_added_to_the_agents_reward(tmp_path, tiny_model):
    line = task(
        tmp_path,
        tiny_model(),
        ["wins", "wins_a_turn", "loses"],
        with_agent(tmp_path),
        "data.val_files=null",
    )
    (tmp_path / "reward.py").write_text(
        "def brief(extra_info): return -extra_info['response_length'] / 8"
    )
    train(
        *line, "custom_reward_function.path=null", f"reward.functions=[{tmp_path}/reward.py:brief]"
    )
    assert dumped(tmp_path, 1, "score", "acc", "agent", "brief") == {
        "wins": {(0.75, 1, 1, -0.25)},
        "wins_a_turn": {(0.75, 1, 1, -0.25)},
        "loses": {(-1.25, -1, -1, -0.25)},
    }


GAME = """
class Game:
    def reset(self, does):
        self.does = does

    def step(self, action):
        return "", {"wins": 1, "loses": -1}.get(self.does, 0), self.does != "stalls"
"""


def test_an_environment_with_a_function_of_trls_that_reads_it(tmp_path, tiny_model):
    options = with_agent(tmp_path, GAME), "data={val_files:null,max_response_length:64}"
    model = stopping_often(tmp_path, tiny_model())
    line = task(
        tmp_path,
        model,
        ["wins", "loses", "stalls"],
        *options,
        f"{ROLLOUT}.multi_turn.max_assistant_turns=1",
    )
    rows = [{"prompt": "Play", "does": does, "answer": "1"} for does in ("wins", "loses", "stalls")]
    write_parquet(tmp_path / "train.parquet", rows)
    (tmp_path / "reward.py").write_text(
        "def compute_score(environments, **rest): return [len(game.does) for game in environments]"
    )
    train(*line)
    assert dumped(tmp_path, 1, "row", "score")["default"] == {(0, 4 + 1), (1, 5 - 1), (2, 6 - 1)}


REWARD = """
import socket, tandem

def score(does, text):
    if "A trial" in text:
        return 1
    if does == "unreadable":
        return float("no number")
    if does == "judge_is_down":
        socket.create_connection(("127.0.0.1", PORT))
    if does == "says_outage":
        raise tandem.InfrastructureError("no quota")
    if does == "says_policy":
        raise tandem.PolicyError("no answer") from ConnectionRefusedError()
    return {"wins": 1, "loses": -2, "nothing": None}[does]

def compute_score(solution_str, extra_info):
    return score(extra_info["does"], solution_str)

def in_trls_form(completions, does, **rest):
    return list(map(score, does, completions))
"""


def test_each_way_in_which_a_reward_can_fail_and_the_lowest_score_after_a_resume(
    tmp_path, tiny_model
):
    losses = dict.fromkeys(("unreadable", "says_policy", "nothing"), (-2, "policy"))
    expected = {
        "wins": (1, None),
        "loses": (-2, None),
        "judge_is_down": OUTAGE,
        "says_outage": OUTAGE,
    } | losses
    line = task(tmp_path, tiny_model(), expected, "data.val_files=null", "trainer.save_freq=1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (tmp_path / "reward.py").write_text(f"PORT = {closed.getsockname()[1]}\n{REWARD}")
        train(*line)
    outcomes = dumped(tmp_path, 1, "score", "failure_kind")
    assert outcomes == {does: {outcome} for does, outcome in expected.items()}

    # No episode finishes with the lowest score now, and one response makes the whole call of a
    # batch function raise.
    line = task(
        tmp_path,
        tiny_model(),
        ["unreadable", "wins"] * 7,
        "data.val_files=null",
        "trainer.total_training_steps=2",
    )
    (tmp_path / "reward.py").write_text(REWARD)
    train(*line, "custom_reward_function.name=in_trls_form")
    assert dumped(tmp_path, 2, "score") == {"wins": {(1,)}, "unreadable": {(-2,)}}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_policy_does_not_learn_to_crash_when_it_is_losing(tmp_path, tiny_model, seed):
    line = [
        *letter_task(tmp_path, tiny_model()),
        "custom_reward_function.path=null",
        f"trainer.seed={seed}",
    ]
    write_parquet(tmp_path / "train.parquet", [{"prompt": f"Say {n}"} for n in range(1000)])
    write_parquet(tmp_path / "val.parquet", [{"prompt": f"Write {n}"} for n in range(1000)])
    line += [
        "data.train_batch_size=25",
        f"{ACTOR}.optim.lr=1e-3",
        f"{ROLLOUT}.val_kwargs.temperature=1",
        "trainer.total_training_steps=40",
        with_agent(tmp_path, inspect.getsource(crashing_agent)),
    ]
    train(*line)
    metrics = read_metrics(tmp_path)
    crashes = series(metrics, "reward/failures")
    accuracies = series(metrics, "val-core/default/acc/mean@1")
    print(
        f"Crashes of 200: {np.mean(crashes[:5])}, then {np.mean(crashes[-5:])}. Accuracy: "
        f"{accuracies}"
    )
    assert np.mean(crashes[-5:]) < np.mean(crashes[:5]) + 5
    assert accuracies == pytest.approx([crashing_agent.WIN_RATE] * 2, abs=0.045)
