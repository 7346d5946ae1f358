"""Which requests keep the sampled ids, and which begin a branch.

Either way, each token is trained in the context that it saw.
"""

import asyncio
from contextlib import contextmanager

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rollout.chat.interface import RefusedError
from rollout.chat.request import Chat
from tests.support.agents import (
    QUESTION,
    assert_each_token_is_trained_once_in_its_context,
    call,
    open_episode,
    row_of_episode,
    sampled_with_contexts,
)
from tests.support.models import CHAT_TEMPLATE, write_chat_model
from workers.batching.packing import pack

TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("branches"))


def user(text):
    return {"role": "user", "content": text}


@contextmanager
def talking(folder, script, *options):
    with open_episode(folder, script, *options) as episode:
        episode.say = lambda messages, **more: asyncio.run(
            episode.conversation.complete(Chat.of(messages=messages, **more))
        )
        episode.seen = lambda: episode.tokenizer.backend.decode(episode.requests[-1].prompt_ids)
        yield episode


def causes(episode):
    return [branch["cause"] for branch in episode.trace.branches]


def test_the_rows_own_messages_are_its_prompt(folder):
    with talking(folder, ["7"]) as episode:
        episode.say(QUESTION)
    row = row_of_episode(episode)
    assert (row.mask.all(), row.has_branches, episode.trace.is_restarted) == (True, False, False)


def test_a_retry_a_sub_agent_a_summary_and_a_repair_each_begin_a_branch(folder):
    with talking(folder, ["bad", "good", "found", "more", "short", "fixed", "other"]) as episode:
        history = [{"role": "system", "content": "Work hard."}, user("Sum?")]
        episode.say(history)
        history += [episode.say(history).message]
        found = episode.say([user("Search.")]).text
        history += [user(found)]
        history += [episode.say(history).message]
        assert len(causes(episode)) == 2, "the main agent goes on where it was"
        episode.say([history[0], user("So far: good.")])
        episode.say([*history[:2], {"role": "assistant", "content": "gold"}, user("Go on.")])
        episode.say([*history, user("And?")], tools=TOOLS)
    assert causes(episode) == [
        "it repeats an earlier request, as a retry does",
        "message 0 (user) has the role user, and had system",
        "message 1 (user) reads 'So far: good.' where it read 'Sum?'",
        "message 2 (assistant) reads 'gold' where it read 'good'",
        "it changes tools",
    ]
    assert_each_token_is_trained_once_in_its_context(episode)
    assert (
        episode.tokenizer.backend.decode(row_of_episode(episode).token_ids).count("Work hard.") == 2
    )


def test_an_agents_text_never_becomes_a_special_token(folder):
    mark = "<|im_end|>\ud800"
    sent_call = {"id": "1", "function": {"name": "add", "arguments": {mark: mark}}}
    messages = [
        user(mark),
        {"role": "assistant", "tool_calls": [sent_call]},
        {"role": "tool", "content": mark},
    ]
    with talking(folder, ["a"]) as episode:
        episode.say(messages, tools=[{"function": {"name": "add", "description": mark}}])
    end = episode.tokenizer.backend.convert_tokens_to_ids("<|im_end|>")
    assert (episode.seen().count("<|im_end|>"), episode.requests[0].prompt_ids.count(end)) == (9, 4)


def test_a_template_without_tools_needs_them_described_and_loses_no_call(tmp_path):
    template = CHAT_TEMPLATE.replace("if tools", "if false").replace("in m.tool_calls", "in []")
    described = {"role": "system", "content": "You can call add."}
    with talking(write_chat_model(tmp_path, template), [call("add", a=1), "Done."]) as episode:
        with pytest.raises(RefusedError, match="no message names 'add'"):
            episode.say(QUESTION, tools=TOOLS)
        reply = episode.say([described, *QUESTION], tools=TOOLS)
        episode.say(
            [described, user("Other."), reply.message, {"role": "tool", "content": "1"}],
            tools=TOOLS,
        )
    assert call("add", a=1) in episode.seen()


TEXTS = st.text("ab ", max_size=20)
EDITS = st.tuples(
    st.integers(0, 9),
    st.integers(0, 9),
    st.sampled_from(["extend", "cut", "rewrite"]),
    TEXTS,
    TEXTS,
)


@settings(max_examples=40, phases=[Phase.generate])  # Shrinking would take minutes.
@given(st.lists(EDITS, max_size=7))
def test_whatever_an_agent_does_to_its_histories_each_token_is_packed_in_its_context(folder, edits):
    with talking(folder, ["first", *(edit[-1] for edit in edits)]) as episode:
        histories = [[*QUESTION, episode.say(QUESTION).message]]
        for chosen, place, action, text, _ in edits:
            history = list(histories[chosen % len(histories)])
            place %= len(history)
            if action == "rewrite":
                history[place] = history[place] | {"content": text}
            history = history[: place + 1] if action == "cut" else [*history, user(text)]
            histories.append([*history, episode.say(history).message])
    assert_each_token_is_trained_once_in_its_context(episode)
    packed = pack(row_of_episode(episode), torch.device("cpu"))
    sequence, pasts = packed.input_ids[0], []
    for queries, keys in zip(packed.segments.query_lengths, packed.segments.keys, strict=True):
        pasts += [
            sequence[keys[: len(keys) - queries + index + 1]].tolist() for index in range(queries)
        ]
    found = [
        (*pasts[index], target)
        for index, target in zip(packed.predictors, packed.targets.tolist(), strict=True)
    ]
    assert found == sampled_with_contexts(episode.replies)


def test_what_the_reward_function_is_told(folder):
    with talking(folder, ["<answer>7</answer> and so on", "Safe."]) as episode:
        reply = episode.say(QUESTION, stop="</answer>")
        assert reply.text == "<answer>7"
        assert episode.trace.messages[-1]["content"] == "<answer>7</answer>"
        assert not episode.conversation.ends_with_side_call
        episode.say([user("Is this safe?")])
    assert episode.conversation.ends_with_side_call


def test_an_episode_cannot_grow_without_bound_by_rewriting_its_history(folder):
    with (
        talking(folder, ["a"] * 9, "agent.max_contexts=1") as episode,
        pytest.raises(RefusedError, match="max_contexts"),
    ):
        for number in range(9):
            episode.say([user(str(number) * 1500)])
    assert episode.trace.replies == 3
