"""Episodes as rows for SFT and DPO, and the command that writes them."""

import json
import math

import pyarrow.parquet as pq
import pytest

import tandem
from config.errors import UserError
from tests.support.runs import write_run
from tests.support.stored_episodes import episode, write_step
from trainer import list_episodes

ASKED = [{"role": "user", "content": "Sum?"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def with_call(call_id, answer, reward):
    call = {"id": call_id, "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        *ASKED,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": answer},
    ]
    return episode(group=1, messages=messages, tools=TOOLS, reward=reward)


@pytest.fixture
def listed(tmp_path):
    write_run(tmp_path, {})
    episodes = [
        episode(output="cut", reward=3, was_cut=True),
        episode(output="failed", reward=2, failure_kind="policy"),
        episode(output="good\ud800", reward=1),
        episode(output="bad", reward=0),
        episode(output=" ", reward=-1),
        episode(output="unscored", reward=None),
        with_call("x", "2", 1),
        with_call("y", "3", 0.5),
        episode(group=2, output="same", reward=1),
        episode(group=2, output="same ", reward=0),
        episode(group=3, input="Own question", reward=1),
        episode(group=3, input="Other question", output="5", reward=0),
    ]
    write_step(tmp_path, 1, episodes)
    write_step(tmp_path, 1, [episode(output="held out")], "validation")

    def listed(*flags):
        list_episodes.main([str(tmp_path), f"--out={tmp_path}/out.parquet", *flags])
        return pq.read_table(tmp_path / "out.parquet").to_pylist()

    return listed


def test_sft_rows_are_finished_training_episodes(listed):
    rows = listed("--kind=sft", "--min-reward=1")
    assert [row["messages"][-1]["content"] for row in rows] == ["good?", "2", "same", "4"]
    assert [row["tools"] and json.loads(row["tools"]) for row in rows[:2]] == [None, TOOLS]
    assert rows[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'


def test_a_pair_parts_at_a_reply_of_the_model(listed):
    pairs = [
        (len(row["prompt"]), row["chosen"][0]["content"], row["rejected"][0]["content"])
        for row in listed("--kind=preferences")
    ]
    assert pairs == [(1, "good?", "bad"), (3, "2", "3")]


def test_a_sample_says_how_to_keep_everything(listed, messages):
    assert len(listed()) == 12
    assert "set trainer.rollout_data_dir" in messages.text
    assert [row["output"] for row in listed("--split=validation")] == ["held out"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--steps", "5"], "the latest are 1"),
        (["--kind=preferences", "--min-reward=9"], "No group has"),
        (["--kind=groups"], "no group log"),
        (["--out=run.json"], "not named .parquet"),
    ],
)
def test_what_cannot_be_listed_is_refused(listed, tmp_path, flags, said):
    with pytest.raises(UserError, match=said):
        listed(*flags)
    assert not list(tmp_path.glob("*.parquet*"))


@pytest.mark.parametrize(
    "arguments", [{"kind": "dpo"}, {"steps": "12"}, {"steps": [math.pi]}, {"min_reward": "1"}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(tandem.UserError, match=f"{next(iter(arguments))} must be"):
        tandem.episodes("run", **arguments)
