"""What the model sees of its earlier turns, and what an episode records of them."""

import asyncio
import dataclasses
import json
from contextlib import contextmanager

import pytest

from rollout.batch import Finish
from rollout.chat import history
from rollout.chat.exchanges import request_of
from rollout.chat.interface import LimitReachedError
from rollout.chat.request import Chat
from rollout.environments.loop import LoopConversation
from tests.support.agents import (
    QUESTION,
    assert_each_token_is_trained_once_in_its_context,
    call,
    open_episode,
    row_of_episode,
)
from tests.support.models import write_chat_model
from tests.support.peers import needs_peers
from tests.zoo.checkpoints import write_tokenizer_and_config
from tests.zoo.families import FAMILIES

FUNCTION = {
    "strict": True,
    "name": "add",
    "description": "Add.",
    "parameters": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("contexts"))


def with_template(folder, template):
    write_tokenizer_and_config(dataclasses.replace(FAMILIES["qwen3"], template=template), folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@contextmanager
def talking(folder, script, *options, **limits):
    with open_episode(folder, script, *options, **limits) as episode:
        episode.loop = LoopConversation(episode.conversation, None)
        episode.generate = lambda messages=None, **more: asyncio.run(
            episode.loop.generate(messages, **more)
        )
        episode.seen = lambda: episode.tokenizer.backend.decode(episode.requests[-1].prompt_ids)
        yield episode


def served(episode, messages, **variables):
    """Return the prompt that stock transformers makes of these messages."""
    backend = episode.tokenizer.backend
    return backend.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **variables
    )


def test_a_stop_sequence_stays_in_every_turn_and_the_agent_gets_the_text_without_it(folder):
    with talking(
        folder, ["<sql>1</sql> and on", "<sql>2</sql> and on", "<sql>3</sql>", "Done."]
    ) as episode:
        assert episode.generate(stop="</sql>").text == "<sql>1"
        episode.loop.add("user", "Rows: 1")
        episode.generate(stop="</sql>")
        whole = [*QUESTION, assistant("<sql>1</sql>"), user("Rows: 1")]
        assert episode.seen() == served(episode, whole)
        # A client may send a reply back as it got it, or with the stop put back.
        episode.generate(
            [*QUESTION, assistant("<sql>1"), user("Rows: 1"), assistant("<sql>2</sql>"), user("?")]
        )
        assert episode.seen() == served(episode, [*whole, assistant("<sql>2</sql>"), user("?")])
    written = [message["content"] for message in episode.trace.messages[::2]]
    assert (
        written
        == [one["text"] for one in episode.trace.exchanges]
        == [f"<sql>{n}</sql>" for n in (1, 2, 3)]
    )
    [solution] = episode.tokenizer.decode(row_of_episode(episode).final_responses())
    assert (solution.count("</sql>"), episode.trace.branches) == (3, [])


def test_a_call_that_ends_at_a_stop_sequence_is_read(folder):
    with talking(folder, [f"Now. {call('add', a=1)} and on"]) as episode:
        reply = episode.generate(tools=TOOLS, stop="</tool_call>")
    assert [(one.name, one.arguments) for one in reply.tool_calls] == [("add", {"a": 1})]
    assert reply.message["content"] == "Now."


@needs_peers
@pytest.mark.parametrize(
    ("template", "variables", "sends_thinking", "branches"),
    [
        ("qwen3", {}, True, [3]),
        ("qwen3", {}, False, [2, 3]),
        ("qwen3", {"enable_thinking": False}, True, [2, 3]),
        ("qwen2_5", {}, False, []),
    ],
)
def test_each_context_is_what_the_template_gives(
    tmp_path, template, variables, sends_thinking, branches
):
    thinking = "" if variables else "<think>\nHm.\n</think>\n\n"
    calling = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    script = [f"{thinking}I add.\n{calling}", f"{thinking}It is 7.", "Yes."]
    with talking(with_template(tmp_path, template), script, tokens=9999, context=9999) as episode:
        messages, as_served = list(QUESTION), list(QUESTION)
        for answer in ({"role": "tool", "content": "7"}, user("Sure?"), None):
            message = episode.generate(messages, tools=TOOLS, variables=variables).message
            assert episode.seen() == served(episode, as_served, tools=TOOLS, **variables)
            if not sends_thinking:
                message = {
                    name: value for name, value in message.items() if name != "reasoning_content"
                }
            messages += [message, answer]
            # Qwen2.5 is served without a parser for thinking, which therefore stays in the content.
            as_served += [
                message | {"content": thinking * (template == "qwen2_5") + message["content"]},
                answer,
            ]
    assert [branch["request"] for branch in episode.trace.branches] == branches
    assert_each_token_is_trained_once_in_its_context(episode)
    ids = episode.conversation.recorder.written_response() or row_of_episode(episode).token_ids
    assert all(text in episode.tokenizer.backend.decode(ids) for text in script)


@pytest.mark.parametrize("keeps", [True, False])
def test_added_messages_count_whether_or_not_the_thinking_stays(folder, keeps):
    options = ["agent.keep_thinking=true"] * keeps
    with talking(folder, ["<think>Hm.</think>7", "a" * 99], *options, tokens=80) as episode:
        episode.generate()
        episode.loop.add("user", "Sure?")
        reply = episode.generate()
    added = "\n<user\nSure?>\n<assistant\n"
    assert ("Hm." in episode.seen(), len(episode.trace.branches)) == (keeps, 0 if keeps else 1)
    assert reply.completion_tokens == 80 - len("<think>Hm.</think>7>") - len(added)


def test_a_prompt_that_the_template_did_not_write_is_not_written_anew(folder):
    with talking(folder, ["<think>Hm.</think>7", "Yes."], prompt_text="Sum?") as episode:
        episode.generate()
        episode.loop.add("user", "Sure?")
        episode.generate()
    assert episode.seen().startswith("Sum?<think>Hm.")
    assert "formatted already" in episode.trace.notes[0]


def test_a_call_that_the_agent_does_not_get_leaves_the_context(folder):
    with talking(folder, [call("add", a=1) + call("add", a=2), "Done."]) as episode:
        message = episode.generate(QUESTION, tools=TOOLS, max_calls=1).message
        messages = [*QUESTION, message, {"role": "tool", "content": "1"}]
        episode.generate(messages, tools=TOOLS)
        assert episode.seen() == served(episode, messages, tools=TOOLS)


def test_a_last_message_of_the_assistants_is_continued(folder):
    with talking(folder, [" 7.", " sure.", "Hm.</think>8", "Again."]) as episode:
        episode.loop.add("assistant", "It is")
        assert episode.generate().text == " 7."
        assert episode.seen() == served(episode, QUESTION) + "It is"
        earlier = [*QUESTION, assistant("It is 7."), user("Sure?")]
        episode.generate([*earlier, assistant("I am")])
        assert episode.seen() == served(episode, earlier) + "I am"
        assert (episode.trace.branches, episode.trace.sampled) == ([], [0, 2])
        episode.loop.restart([*QUESTION, assistant("<think>So. ")])
        assert episode.generate().message == assistant("8") | {"reasoning_content": "Hm."}
        episode.generate([*earlier, assistant("I am sure.")])
        assert episode.seen().endswith("I am sure.<|im_end|>\n<|im_start|>assistant\n"), (
            "it had ended"
        )
    assert_each_token_is_trained_once_in_its_context(episode)


def test_requests_at_the_same_time_share_the_episodes_tokens(folder):
    async def at_once(conversation):
        return await asyncio.gather(
            *(conversation.complete(Chat.of(messages=QUESTION)) for _ in range(4))
        )

    with open_episode(folder, ["a" * 9] * 4, tokens=25) as episode:
        episode.may_reply.clear()

        async def run():
            asyncio.get_running_loop().call_later(0.05, episode.may_reply.set)
            return await at_once(episode.conversation)

        replies = asyncio.run(run())
    found = sorted((reply.completion_tokens, reply.was_cut) for reply in replies)
    assert found == [(1, True), (4, True), (10, False), (10, False)]
    assert row_of_episode(episode).mask.sum() == 25


def test_an_agents_own_limit_is_told_from_the_runs(folder):
    with talking(folder, ["a" * 9] * 2, tokens=8) as episode:
        episode.generate(QUESTION, max_tokens=3)
        assert episode.conversation.has_turns_left
        episode.generate(QUESTION, max_tokens=7)
    assert [exchange["finish"] for exchange in episode.trace.exchanges] == ["max_tokens", "length"]
    assert episode.trace.counts == {"agent/replies_cut_by_max_tokens": 1}
    assert row_of_episode(episode).finish.tolist() == [Finish.LENGTH]


def test_exchanges_hold_each_request_once_and_comparing_a_request_is_linear(folder, monkeypatch):
    turns, compared, is_same = 30, [], history.is_same
    monkeypatch.setattr(history, "is_same", lambda *pair: compared.append(1) or is_same(*pair))
    with talking(
        folder, [f"<{n}>" for n in range(turns + 2)], tokens=9999, context=9999
    ) as episode:
        messages, sent = [user("Start.")], []

        def ask(messages, **more):
            sent.append((list(messages), more.get("tools", [])))
            return episode.generate(messages, **more).message

        for number in range(turns):
            messages += [ask(messages, tools=TOOLS), user(f"Go {number}.")]
        compared.clear()
        ask([*messages[:-2], assistant("Edited."), user("Go.")], tools=TOOLS)
        assert len(compared) < 4 * len(messages)
        ask([user("Aside.")])
        episode.conversation.add_reward(0.5, reply=1)
    exchanges = json.loads(json.dumps(episode.trace.exchanges))
    assert [request_of(exchanges, index) for index in range(len(sent))] == sent
    assert sum(len(one["messages"]) for one in exchanges) == turns + 3
    assert [one["branch"] for one in exchanges] == [0] * turns + [1, 2]
    assert [one["reward"] for one in exchanges[:3]] == [None, 0.5, None]
    assert [one["prompt_tokens"] for one in exchanges] == [
        len(one.prompt_ids) for one in episode.requests
    ]
    row = row_of_episode(episode)
    assert sum(one["sampled_tokens"] for one in exchanges) == row.mask.sum()
    rewarded = row.token_ids[: row.turn_rewards.argmax() + 1]
    assert episode.tokenizer.backend.decode(rewarded).endswith("<1><|im_end|>")


@pytest.mark.parametrize("place", ["message", "tool", "arguments"])
def test_a_huge_request_is_not_tokenized_to_its_end(folder, monkeypatch, place):
    huge, lengths = "a" * 2_000_000, []
    calling = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "add", "arguments": {"a": huge}}}],
    }
    fields = {
        "message": {"messages": [user(huge)]},
        "tool": {
            "messages": QUESTION,
            "tools": [{"function": {"name": "add", "description": huge}}],
        },
        "arguments": {"messages": [*QUESTION, calling, user("?")]},
    }[place]
    with open_episode(folder, []) as episode:
        tokenizer = episode.conversation.context.encoder.tokenizer
        encode = tokenizer.encode_rendered
        monkeypatch.setattr(
            tokenizer,
            "encode_rendered",
            lambda texts: lengths.extend(map(len, texts)) or encode(texts),
        )
        assert episode.conversation.count_tokens(Chat.of(**fields)) > 4000
        with pytest.raises(LimitReachedError, match="tokens or more"):
            asyncio.run(episode.conversation.complete(Chat.of(**fields)))
    assert sum(lengths) < len(huge) / 10


@needs_peers
@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_6", "gemma", "gemma3", "gptoss", "mistral_v3"]
)
def test_no_message_is_lost_or_refused_for_its_role(tmp_path, template):
    roles = ["developer", "developer", "user", "user", "system"]
    messages = [{"role": role, "content": f"Text {number}."} for number, role in enumerate(roles)]
    with talking(with_template(tmp_path, template), ["a", "b"]) as episode:
        messages += [
            episode.generate(messages).message,
            user("Text 5."),
            {"role": "system", "content": "Text 6."},
        ]
        episode.generate(messages)
    assert [episode.seen().count(f"Text {number}.") for number in range(7)] == [1] * 7
    if template == "qwen3":
        assert episode.seen().count("<|im_start|>system") == 4, (
            "this template takes them as they are"
        )
