"""Streams carry tokens as they are sampled, and add up to the reply that is not streamed."""

import asyncio
import math
import time

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.batch import Finish
from rollout.chat.draft import Draft, ResponseBudget
from rollout.chat.reading import ReplyReader
from rollout.chat.request import Chat
from rollout.chat.streaming import ReplyStream, parts_of
from rollout.chat.tool_formats import tool_parsers
from rollout.endpoint import responder
from rollout.engines.base import Completion, Request, Sampling
from tests.support.agents import QUESTION, call, open_episode, row_of_episode, settings_for
from tests.support.models import write_chat_model

FUNCTION = {
    "name": "add",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
REPLY = f"<think>\nHm é.\n</think>\n\nI add 😀. {call('add', a=1)}\n{call('add', a=2)}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("streaming"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return settings_for(folder)[1]


class ChatApi:
    def __init__(self, episode):
        self.client = openai.OpenAI(
            base_url=episode.url, api_key=episode.key, max_retries=0, timeout=20
        )
        self.options = {"model": "any", "messages": QUESTION, "tools": TOOLS}

    def whole(self):
        return self._result(self.client.chat.completions.create(**self.options))

    def stream(self):
        with self.client.chat.completions.stream(**self.options) as stream:
            yield from (event.model_dump_json() for event in stream if event.type == "chunk")
            self.streamed = self._result(stream.get_final_completion())

    def _result(self, completion):
        [choice] = completion.choices
        calls = [(one.function.name, one.function.arguments) for one in choice.message.tool_calls]
        return choice.message.reasoning_content, choice.message.content, calls, choice.finish_reason


class ResponsesApi(ChatApi):
    def __init__(self, episode):
        super().__init__(episode)
        self.options = {
            "model": "any",
            "input": "Sum?",
            "tools": [{"type": "function", **FUNCTION}],
        }

    def whole(self):
        return self._result(self.client.responses.create(**self.options).output)

    def stream(self):
        items = []
        with self.client.responses.stream(**self.options) as stream:
            for event in stream:
                items += [event.item] if event.type == "response.output_item.done" else []
                yield event.model_dump_json(warnings=False)
            assert [item.id for item in stream.get_final_response().output] == [
                item.id for item in items
            ]
        self.streamed = self._result(items)

    def _result(self, items):
        thinking, text, *calls = items
        return (
            thinking.content[0].text,
            text.content[0].text,
            [(one.name, one.arguments) for one in calls],
        )


class AnthropicApi:
    def __init__(self, episode):
        self.client = anthropic.Anthropic(
            base_url=episode.url, api_key=episode.key, max_retries=0, timeout=20
        )
        tools = [{"name": "add", "input_schema": FUNCTION["parameters"]}]
        self.options = {"model": "any", "messages": QUESTION, "tools": tools, "max_tokens": 999}

    def whole(self):
        return self._result(self.client.messages.create(**self.options))

    def stream(self):
        with self.client.messages.stream(**self.options) as stream:
            yield from (event.model_dump_json() for event in stream)
            self.streamed = self._result(stream.get_final_message())

    def _result(self, message):
        thinking, text, *calls = message.content
        inputs = [(one.name, one.input) for one in calls]
        return (
            thinking.thinking,
            text.text,
            inputs,
            message.stop_reason,
            message.usage.output_tokens,
        )


@pytest.mark.parametrize("kind", [ChatApi, ResponsesApi, AnthropicApi])
def test_each_part_arrives_before_the_next_is_sampled_and_a_pause_has_events(
    folder, kind, monkeypatch
):
    monkeypatch.setattr(responder, "KEEP_ALIVE_S", 0.02)
    with open_episode(folder, [REPLY, REPLY]) as episode:
        api, episode.most_streamed = kind(episode), 0
        events, deadline = api.stream(), time.monotonic() + 30

        def wait_for(text):
            while text not in next(events):
                assert time.monotonic() < deadline, f"{text} has not arrived"

        for sampled, shown in [
            ("", "{"),
            ("é.", "."),
            ("😀. <tool", "😀"),
            ("</tool_call>", "call_"),
        ]:
            episode.most_streamed = len(REPLY[: REPLY.index(sampled) + len(sampled)].encode())
            wait_for(shown)
            for _ in range(8):  # The engine now pauses, and the client still gets events.
                assert "<tool" not in next(events)
        assert not episode.trace.replies
        episode.most_streamed = math.inf
        list(events)
        assert api.streamed == api.whole()
    assert api.streamed[:2] == ("Hm é.", "I add 😀.") and len(api.streamed[2]) == 2


def test_langchain_waits_out_a_pause(folder, monkeypatch):
    from langchain_openai import ChatOpenAI

    async def read(episode):
        model = ChatOpenAI(
            model="any", base_url=episode.url, api_key=episode.key, stream_chunk_timeout=1
        )
        chunks = []
        async for chunk in model.astream("Sum?"):
            if not chunks:
                asyncio.get_running_loop().call_later(1.5, episode.may_reply.set)
            chunks.append(chunk.content)
        return "".join(chunks)

    monkeypatch.setattr(responder, "KEEP_ALIVE_S", 0.05)
    with open_episode(folder, ["Late."]) as episode:
        episode.may_reply.clear()
        assert asyncio.run(read(episode)) == "Late."


def test_what_a_client_has_read_before_it_closes_the_stream_is_trained(folder):
    with open_episode(folder, ["<answer>7</answer> and on and on"]) as episode:
        episode.most_streamed, text = len("<answer>7</answer>"), ""
        with ChatApi(episode).client.chat.completions.create(
            model="any", messages=QUESTION, stream=True
        ) as stream:
            while "</answer>" not in text:
                text += next(stream).choices[0].delta.content or ""
        deadline = time.monotonic() + 10
        while not episode.trace.exchanges and time.monotonic() < deadline:
            time.sleep(0.01)
    row = row_of_episode(episode)
    assert episode.tokenizer.backend.decode(row.token_ids[row.mask]) == text == "<answer>7</answer>"
    assert episode.trace.exchanges[0]["finish"] == "disconnect"
    assert row.finish.tolist() == [Finish.STOP]


PIECES = [
    *("a", " ", "\n", "é", "😀", "<", "[", "{", "STOP", "ST", "<|im_start|>"),
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"),
    *("<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|>"),
]
CALLS = {
    "hermes": call("add", a=1),
    "qwen3_coder": "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>",
    "mistral": '[TOOL_CALLS]add[ARGS]{"a": 1}',
    "llama3_json": '{"name": "add", "parameters": {"a": 1}}',
    "gpt-oss": '<|channel|>commentary to=functions.add<|message|>{"a": 1}',
}


@settings(max_examples=300, deadline=None)
@given(st.data(), st.sampled_from(list(CALLS)), st.booleans(), st.booleans())
def test_whatever_is_sampled_the_pieces_add_up_to_the_reply(
    tokenizer, data, name, is_open, has_tools
):
    # Mistral's call runs to the end of the text, so there another format's tag is no boundary.
    pieces = [piece for piece in PIECES if name != "mistral" or "tool_call" not in piece]
    text = "".join(data.draw(st.lists(st.sampled_from([*pieces, *[CALLS[name]] * 3]), max_size=9)))
    [ids] = tokenizer.encode_rendered([text + "<|im_end|>"])
    ids = ids[: data.draw(st.just(len(ids)) | st.integers(1, len(ids)))]
    finish = Finish.STOP if tokenizer.backend.decode(ids[-1]) == "<|im_end|>" else Finish.LENGTH
    completion = Completion(0, ids, [-float(index) for index in range(len(ids))], finish)
    stop = data.draw(st.sampled_from([[], ["STOP", "é😀"], ["</tool_call>"], ["\n\n"]]))
    chat = Chat.of(
        messages=QUESTION, tools=TOOLS * has_tools, stop=stop, is_streamable=True, top_log_probs=0
    )
    reader = ReplyReader(
        tokenizer, tool_parsers()[name], chat, Request(0, (1,), Sampling(999), 0), is_open
    )
    draft, step = Draft(0, reader, ResponseBudget(999)), data.draw(st.sampled_from([1, 1, 2, 7]))
    stream, deltas = ReplyStream(draft), []
    for start in range(0, len(ids) - 1, step):
        draft.add(completion.part(start, min(start + step, len(ids) - 1)))
        deltas += stream.changes()
    reply = reader.read(completion).reply
    joined = []
    for delta in [*deltas, *stream.rest(reply)]:
        if joined and joined[-1].kind == delta.kind != "call":
            joined[-1] = delta._replace(value=joined[-1].value + delta.value)
        elif delta.kind != "log_probs":
            joined.append(delta)
    assert joined == list(parts_of(reply))
    streamed = [entry for delta in deltas if delta.kind == "log_probs" for entry in delta.value]
    assert streamed == reply.log_probs[: len(streamed)]
