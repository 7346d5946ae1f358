"""The endpoint as the official clients and the agent frameworks see it."""

import asyncio
import http.client
import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from rollout.chat import conversation as limits
from rollout.chat.interface import MAX_REQUEST_BYTES
from rollout.endpoint import responder
from tests.support.agents import (
    QUESTION,
    assert_each_token_is_trained_once_in_its_context,
    call,
    open_episode,
)
from tests.support.models import write_chat_model

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Add.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "add", "description": "Add.", "input_schema": PARAMETERS}]
CALLING = f"<think>Hm.</think>I add. {call('add', a=3, b='4')}{call('add', a=1, b=0)}"
SCRIPT = [CALLING, "<think>Good.</think>It is 7.", "Yes."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("endpoint"))


def openai_client(episode, **options):
    return openai.OpenAI(base_url=episode.url, api_key=episode.key, max_retries=0, **options)


def anthropic_client(episode):
    return anthropic.Anthropic(base_url=episode.url, api_key=episode.key, max_retries=0)


def ask(episode, messages=QUESTION, **options):
    return openai_client(episode).chat.completions.create(model="any", messages=messages, **options)


def assert_one_exact_context(episode):
    assert (episode.trace.replies, episode.trace.branches) == (len(episode.replies), [])
    assert_each_token_is_trained_once_in_its_context(episode)
    text = episode.tokenizer.backend.decode(episode.requests[-1].prompt_ids)
    assert (
        f"{CALLING}<|im_end|>\n<|im_start|>tool\n7<|im_end|>\n<|im_start|>tool\n1<|im_end|>\n"
        in text
    )


@pytest.mark.parametrize("streams", [False, True])
def test_chat_completions(folder, streams):
    with open_episode(folder, SCRIPT, "agent.keep_thinking=true") as episode:
        client, messages = openai_client(episode), list(QUESTION)

        def complete():
            options = {"model": "gpt-9", "messages": messages, "tools": TOOLS}
            if not streams:
                return client.chat.completions.create(**options)
            with client.chat.completions.stream(
                **options, stream_options={"include_usage": True}
            ) as stream:
                return stream.get_final_completion()

        first = complete()
        [choice], usage = first.choices, first.usage
        assert (first.model, choice.finish_reason) == ("gpt-9", "tool_calls")
        assert (choice.message.content, choice.message.reasoning_content) == ("I add.", "Hm.")
        found = [json.loads(one.function.arguments) for one in choice.message.tool_calls]
        assert found == [{"a": 3, "b": 4}, {"a": 1, "b": 0}]
        assert usage.prompt_tokens == len(episode.requests[0].prompt_ids)
        assert usage.completion_tokens == len(CALLING) + 1
        answers = zip(choice.message.tool_calls, "71", strict=True)
        messages += [
            choice.message,
            *({"role": "tool", "tool_call_id": one.id, "content": text} for one, text in answers),
        ]
        [second] = complete().choices
        assert (second.message.content, second.finish_reason) == ("It is 7.", "stop")
        messages += [
            {"role": "assistant", "content": second.message.content},
            {"role": "user", "content": "Sure?"},
        ]
        assert complete().choices[0].message.content == "Yes."
        assert [model.id for model in client.models.list()] == ["policy"]
    assert_one_exact_context(episode)
    assert len(episode.trace.tool_rewards) == 2


@pytest.mark.parametrize("streams", [False, True])
def test_anthropic_messages(folder, streams):
    with open_episode(folder, SCRIPT) as episode:
        client, messages = anthropic_client(episode), list(QUESTION)
        options = {
            "model": "claude",
            "system": "Be brief.",
            "messages": messages,
            "tools": ANTHROPIC_TOOLS,
        }

        def complete():
            if not streams:
                return client.messages.create(**options, max_tokens=4096)
            with client.messages.stream(**options, max_tokens=4096) as stream:
                return stream.get_final_message()

        counted, first = client.messages.count_tokens(**options), complete()
        thinking, text, *calls = first.content
        assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "I add.", "tool_use")
        found = [(one.name, one.input) for one in calls]
        assert found == [("add", {"a": 3, "b": 4}), ("add", {"a": 1, "b": 0})]
        assert (
            counted.input_tokens == first.usage.input_tokens == len(episode.requests[0].prompt_ids)
        )
        assert first.usage.output_tokens == len(CALLING) + 1
        results = [
            {"type": "tool_result", "tool_use_id": one.id, "content": n}
            for one, n in zip(calls, "71", strict=True)
        ]
        messages += [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ]
        second = complete()
        assert (second.content[-1].text, second.stop_reason) == ("It is 7.", "end_turn")
    assert_one_exact_context(episode)


@pytest.mark.parametrize("api", ["responses", "chat_completions"])
@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk(folder, api, streams):
    import agents

    @agents.function_tool
    def add(a: int, b: int) -> int:
        return a + b

    async def run(client):
        kind = (
            agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
        )
        agent = agents.Agent("adder", instructions="Add.", tools=[add], model=kind("gpt-5", client))
        if not streams:
            return await agents.Runner.run(agent, "Sum?")
        result = agents.Runner.run_streamed(agent, "Sum?")
        deltas = [
            one.data.delta
            async for one in result.stream_events()
            if getattr(getattr(one, "data", 0), "type", 0) == "response.output_text.delta"
        ]
        assert "".join(deltas) == "I add.It is 7."
        return result

    agents.set_tracing_disabled(True)
    with open_episode(folder, SCRIPT) as episode:
        result = asyncio.run(run(openai.AsyncOpenAI(base_url=episode.url, api_key=episode.key)))
    assert result.final_output == "It is 7."
    assert_one_exact_context(episode)


def test_the_responses_stream_helper(folder):
    with open_episode(folder, SCRIPT) as episode:
        options = {"model": "any", "input": "Sum?", "tools": [{"type": "function", **FUNCTION}]}
        with openai_client(episode).responses.stream(**options) as stream:
            response = stream.get_final_response()
    found = [item.type for item in response.output]
    assert found == ["reasoning", "message", "function_call", "function_call"]
    assert (response.output_text, response.usage.output_tokens) == ("I add.", len(CALLING) + 1)


def test_langgraph(folder):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    with open_episode(folder, SCRIPT) as episode:
        model = ChatOpenAI(model="any", base_url=episode.url, api_key=episode.key).bind_tools([add])
        graph = StateGraph(MessagesState).add_node("tools", ToolNode([add]))
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge(
            "tools", "model"
        )
        assert graph.compile().invoke({"messages": QUESTION})["messages"][-1].content == "It is 7."
    assert_one_exact_context(episode)


def test_stop_max_tokens_and_the_choice_of_calls(folder):
    with open_episode(
        folder, ["Go. Observation: no", "Go. END", "abcdef", "abcdef", CALLING, CALLING, " 7"]
    ) as episode:
        [choice] = ask(episode, stop=["Observation:", "no"]).choices
        assert (choice.message.content, choice.finish_reason) == ("Go. ", "stop")
        client = anthropic_client(episode)
        stopped = client.messages.create(
            model="any", messages=QUESTION, max_tokens=99, stop_sequences=["END"]
        )
        assert stopped.content[0].text == "Go. "
        assert stopped.stop_reason == "stop_sequence"
        assert stopped.stop_sequence == "END"
        [choice] = ask(episode, max_completion_tokens=3).choices
        assert (choice.message.content, choice.finish_reason) == ("abc", "length")
        assert (
            client.messages.create(model="any", messages=QUESTION, max_tokens=2).stop_reason
            == "max_tokens"
        )
        assert (
            len(ask(episode, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls)
            == 1
        )
        assert ask(episode, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
        begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
        assert (
            client.messages.create(model="any", messages=begun, max_tokens=9).content[0].text
            == " 7"
        )
        assert episode.tokenizer.backend.decode(episode.requests[-1].prompt_ids).endswith(
            "assistant\nIt is"
        )
    assert episode.requests[0].stop == ("Observation:", "no")


def test_the_runs_temperature_holds_and_is_noted_once(folder):
    with open_episode(folder, ["a"] * 3) as episode:
        ask(episode, temperature=1, presence_penalty=0)
        assert not episode.trace.notes
        ask(episode, temperature=0), ask(episode, temperature=0.2)
    assert {request.sampling.temperature for request in episode.requests} == {1}
    assert len(episode.trace.notes) == 1 and "sets temperature" in episode.trace.notes[0]


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 33}, "n: Input should be less"),
        ({"top_logprobs": 21}, "top_log_probs: Input should be less"),
        (
            {"response_format": {"type": "json_schema", "schema": {"type": "list"}}},
            "schema cannot be used",
        ),
        ({"functions": [FUNCTION]}, "Send them as tools"),
        ({"guided_regex": "a+"}, "sets guided_regex"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
            "none of the tools",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no function to call"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"chat_template_kwargs": 3}, "wrong type"),
        ({"max_tokens": -1}, "max_tokens: Input should be greater"),
        ({"max_tokens": 0}, "max_tokens: Input should be greater"),
        ({"stop": [""]}, "stop.0"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "human", "content": "?"}]}, "Message 0.*role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "no part of the type 'input_audio'",
        ),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "agent.images=true"),
        (
            {
                "messages": [
                    {"role": "user", "content": [IMAGE | {"image_url": {"url": "file:///a"}}]}
                ]
            },
            "is not fetched",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder, fields, cause):
    with open_episode(folder, []) as episode, pytest.raises(openai.BadRequestError, match=cause):
        ask(episode, extra_body=fields)
    assert (episode.requests, episode.trace.refusals) == ([], 1)


def test_a_full_context_is_an_error_that_each_client_knows_and_an_agent_can_recover_from(folder):
    long = [{"role": "user", "content": "a" * 300}]
    with open_episode(folder, ["Fits."], context=200) as episode:
        with pytest.raises(
            openai.BadRequestError, match="maximum context length is 200 tokens"
        ) as raised:
            ask(episode, long, stream=True)
        assert raised.value.code == "context_length_exceeded"
        with pytest.raises(
            anthropic.BadRequestError, match=r"prompt is too long: 3\d\d tokens > 200 maximum"
        ):
            anthropic_client(episode).messages.create(model="any", messages=long, max_tokens=9)
        with pytest.raises(openai.BadRequestError, match="tokens or more"):
            ask(episode, [{"role": "user", "content": "a" * 10**7}])
        assert ask(episode).choices[0].message.content == "Fits."


def test_the_episodes_limits_hold_across_its_branches(folder):
    with open_episode(folder, ["abc", "defghi"], tokens=8) as episode:
        assert [ask(episode).choices[0].message.content for _ in range(2)] == ["abc", "defg"]
        with pytest.raises(openai.BadRequestError, match=r"data\.max_response_length"):
            ask(episode)


def test_a_key_opens_one_episode_dies_with_it_and_is_never_logged(folder, caplog):
    caplog.set_level(logging.DEBUG, "aiohttp")
    with open_episode(folder, ["a"]) as episode, open_episode(folder, []) as other:
        with pytest.raises(openai.AuthenticationError):
            openai_client(episode).with_options(api_key=other.key).models.list()
        with pytest.raises(anthropic.AuthenticationError):
            anthropic_client(episode).with_options(api_key="x").messages.create(
                model="", messages=QUESTION, max_tokens=1
            )
        with episode.endpoint.opened(other.conversation) as key:
            client = openai_client(episode).with_options(api_key=key)
            with pytest.raises(openai.NotFoundError, match="answers at /v1/chat/completions"):
                client.embeddings.create(model="any", input="a")
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert (episode.trace.refusals, other.trace.refusals) == (0, 1)
        assert post(episode, b"{}", {"Authorization": f"Bearer {episode.key}\x01"})[0] == 400
    assert urlsplit(episode.url).hostname == "127.0.0.1"
    assert episode.key not in caplog.text


def post(episode, body, headers=()):
    connection = http.client.HTTPConnection(urlsplit(episode.url).netloc, timeout=20)
    connection.request(
        "POST", "/v1/chat/completions", body, {"X-Api-Key": episode.key, **dict(headers)}
    )
    response = connection.getresponse()
    return response.status, response.read()


def test_size_and_malformed_bodies(folder):
    with open_episode(folder, []) as episode:
        assert post(episode, b"", {"Content-Length": MAX_REQUEST_BYTES + 1})[0] == 413, (
            "before the body is sent"
        )
        assert post(episode, iter([b" " * (MAX_REQUEST_BYTES + 1)]))[0] == 413
        statuses = [post(episode, body)[0] for body in (b"{", b"[]", b"{}", b"\xff", b"[" * 10**5)]
        assert statuses == [400] * 5


def test_concurrent_calls_up_to_the_limit_and_the_rate(folder):
    most = limits.MAX_REQUESTS_AT_ONCE
    with (
        open_episode(folder, map(str, range(most))) as episode,
        ThreadPoolExecutor(most) as threads,
    ):
        episode.may_reply.clear()
        body = json.dumps({"messages": QUESTION}).encode()
        waiting = [threads.submit(post, episode, body) for _ in range(most)]
        while len(episode.requests) < most:
            time.sleep(0.01)
        with pytest.raises(openai.RateLimitError) as raised:
            ask(episode)
        assert raised.value.response.headers["Retry-After"] == "1"
        episode.may_reply.set()
        texts = {
            json.loads(future.result()[1])["choices"][0]["message"]["content"] for future in waiting
        }
    assert len(texts) == len({request.seed for request in episode.requests}) == most
    assert_each_token_is_trained_once_in_its_context(episode)
    with pytest.raises(limits.RefusedError, match="in a second"):
        for _ in range(limits.MAX_REQUESTS_PER_SECOND + 1):
            with episode.conversation.handling_request():
                pass


def test_a_request_that_is_paused_outlasts_its_clients_timeout(folder, monkeypatch):
    monkeypatch.setattr(responder, "KEEP_ALIVE_S", 0.05)
    with open_episode(folder, ["Late."]) as episode:
        episode.may_reply.clear()
        threading.Timer(2.5, episode.may_reply.set).start()
        assert ask(episode, timeout=1).choices[0].message.content == "Late."


def test_a_request_whose_client_has_left_is_not_trained(folder):
    with open_episode(folder, ["Seen."]) as episode:
        episode.may_reply.clear()
        with pytest.raises(openai.APITimeoutError):
            ask(episode, timeout=0.3)
        time.sleep(0.5)
        episode.may_reply.set()
        assert ask(episode).choices[0].message.content == "Seen."
    assert (len(episode.requests), episode.trace.replies) == (2, 1)
