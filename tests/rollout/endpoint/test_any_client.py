"""The endpoint takes what harnesses send, and no request can pass for a fault of Tandem's."""

import asyncio
import functools
import http.client
import json
import operator
from urllib.parse import urlsplit

import anthropic
import openai
import pydantic
import pytest

from rollout.chat import conversation as limits
from tests.support.agents import (
    QUESTION,
    assert_each_token_is_trained_once_in_its_context,
    call,
    open_episode,
)
from tests.support.models import write_chat_model

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Add.", "strict": True, "parameters": SCHEMA}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("clients"))


def openai_client(episode):
    return openai.OpenAI(base_url=episode.url, api_key=episode.key, max_retries=0)


def seen(episode, index=-1):
    return episode.tokenizer.backend.decode(episode.requests[index].prompt_ids)


def ignored(episode):
    return [
        note.removeprefix("The agent sends ").partition(", which")[0]
        for note in episode.trace.notes
    ]


def test_requests_in_the_manner_of_codex(folder):
    script = [call("team__add", a=1) + call("patch", input="*** x"), "Done."]
    namespace = {
        "type": "namespace",
        "name": "team",
        "description": "",
        "tools": [{"type": "function", **FUNCTION}],
    }
    custom = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "definition": "start: X"},
    }
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [custom]},
        *(
            {"role": "developer", "content": [{"type": "input_text", "text": text}]}
            for text in ("One.", "Two.")
        ),
        {"type": "hologram"},
        *QUESTION,
    ]
    extra = {"client_metadata": {"a": 1}, "prompt_cache_options": {"ttl": 1}, "next_year": 1}
    with open_episode(folder, script) as episode:
        create = functools.partial(
            openai_client(episode).responses.create,
            model="any",
            tools=[namespace, {"type": "web_search"}],
            text={"verbosity": "low"},
            store=False,
            extra_body=extra,
        )
        added, patched = create(input=items).output
        assert (added.type, added.namespace, added.name) == ("function_call", "team", "add")
        assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "patch", "*** x")
        outputs = [
            {"type": f"{one.type}_output", "call_id": one.call_id, "output": "ok"}
            for one in (added, patched)
        ]
        assert create(input=[*items, added, patched, *outputs]).output_text == "Done."
    assert all(
        text in seen(episode)
        for text in ("team__add", "start: X", "One.", "Two.", '"strict": true')
    )
    assert not episode.trace.branches
    assert ignored(episode) == [
        "the field 'next_year'",
        "the field 'text.verbosity'",
        "a tool of the type 'web_search'",
        "an item of the type 'hologram'",
    ]


def test_requests_in_the_manner_of_claude_code(folder):
    with open_episode(folder, [call("add", a=1), "Done."]) as episode:
        client = anthropic.Anthropic(base_url=episode.url, api_key=episode.key, max_retries=0)

        def create(messages):
            billing = f"x-anthropic-billing-header: cc_version=2.1; cch={len(messages)};"
            return client.messages.create(
                model="any",
                max_tokens=999,
                system=[{"type": "text", "text": billing}, {"type": "text", "text": "Be brief."}],
                messages=messages,
                tools=[
                    {"name": "add", "input_schema": SCHEMA, "defer_loading": True},
                    {"type": "bash_9", "name": "b"},
                ],
                extra_body={
                    "output_config": {"effort": "high"},
                    "context_management": {"edits": [{}]},
                },
            )

        messages = [*QUESTION, {"role": "system", "content": [{"type": "text", "text": "Linux."}]}]
        [use] = create(messages).content
        blocks = [{"type": "tool_reference", "tool_name": "Grep"}, {"type": "hologram"}]
        result = {"type": "tool_result", "tool_use_id": use.id, "content": blocks, "is_error": True}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        assert create(messages).content[0].text == "Done."
        assert client.models.retrieve("claude/x").id == "claude/x"
    assert "billing" not in seen(episode)
    assert "system\nLinux." in seen(episode)
    assert "tool\nGrep<" in seen(episode)
    assert not episode.trace.branches
    assert ignored(episode) == [
        "the field 'context_management'",
        "a tool of the type 'bash_9'",
        "a block of the type 'hologram'",
    ]


def test_a_response_and_its_items_can_be_referred_to(folder):
    with open_episode(folder, ["One.", "Two.", "Three."]) as episode:
        responses = openai_client(episode).responses
        counted = responses.input_tokens.count(model="any", input="Sum?").input_tokens
        first = responses.create(model="any", input="Sum?")
        referring = [*QUESTION, {"type": "item_reference", "id": first.output[0].id}, *QUESTION]
        second = responses.create(model="any", input=referring)
        responses.create(model="any", input="Last.", previous_response_id=second.id)
        with pytest.raises(openai.BadRequestError, match="no response with the id"):
            responses.create(model="any", input="?", previous_response_id="resp_1")
    assert counted == len(episode.requests[0].prompt_ids)
    assert [text in seen(episode) for text in ("One.", "Two.", "Last.")] == [True] * 3
    assert not episode.trace.branches


def test_chat_completions_continues_a_message_on_request_and_says_when_it_does_not(folder):
    with open_episode(folder, ["a", "b"]) as episode:
        messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
        create = functools.partial(
            openai_client(episode).chat.completions.create, model="any", messages=messages
        )
        create(extra_body={"continue_final_message": True})
        assert seen(episode).endswith("assistant\nIt is") and not episode.trace.notes
        create()
        assert seen(episode).endswith("assistant\n")
        assert "continue_final_message" in episode.trace.notes[0]


class Total(pydantic.BaseModel):
    total: int


def test_the_structured_outputs_of_langchain_and_the_agents_sdk(folder):
    import agents
    from langchain_openai import ChatOpenAI

    agents.set_tracing_disabled(True)
    with open_episode(folder, ['{"total": 7}', call("Total", total=7), '{"total": 7}']) as episode:
        access = {"base_url": episode.url, "api_key": episode.key}
        for method in ("json_schema", "function_calling"):
            model = ChatOpenAI(model="any", **access).with_structured_output(Total, method=method)
            assert model.invoke("Sum?").total == 7
        model = agents.OpenAIResponsesModel("any", openai.AsyncOpenAI(**access))
        result = asyncio.run(
            agents.Runner.run(agents.Agent("adder", model=model, output_type=Total), "Sum?")
        )
    assert result.final_output.total == 7 and not episode.trace.notes
    assert all("total" in repr(request.constraint) for request in episode.requests)


def test_langchain_knows_a_full_context(folder):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with open_episode(folder, [], context=50) as episode, pytest.raises(ContextOverflowError):
        ChatOpenAI(model="any", base_url=episode.url, api_key=episode.key).invoke("a" * 99)


@pytest.mark.parametrize("streams", [False, True])
def test_each_choice_is_a_trained_branch_with_its_log_probs(folder, streams):
    with open_episode(
        folder, ["é1", "b2", "c3", "Yes."], "multi_turn.max_assistant_turns=2"
    ) as episode:
        completions = openai_client(episode).chat.completions
        options = {"model": "any", "messages": QUESTION}
        if streams:
            with completions.stream(**options, n=3, logprobs=True) as stream:
                choices = stream.get_final_completion().choices
        else:
            choices = completions.create(**options, n=3, logprobs=True).choices
        completions.create(model="any", messages=[*QUESTION, choices[1].message, *QUESTION])
    assert [choice.message.content for choice in choices] == ["é1", "b2", "c3"]
    assert [(one.bytes, one.logprob) for one in choices[0].logprobs.content] == [
        ([n], -1) for n in "é1".encode()
    ]
    assert len({request.seed for request in episode.requests}) == 4
    assert [one["branch"] for one in episode.trace.exchanges] == [0, 1, 2, 1]
    assert_each_token_is_trained_once_in_its_context(episode)


def test_choices_share_the_episodes_tokens_evenly(folder):
    with open_episode(folder, ["a" * 20, "b", "c" * 20], tokens=22) as episode:
        answer = openai_client(episode).chat.completions.create(model="any", messages=QUESTION, n=3)
    assert [choice.finish_reason for choice in answer.choices] == ["length", "stop", "length"]
    assert [len(choice.message.content) for choice in answer.choices] == [10, 1, 10]


SENT_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
PARTS = [{"type": "text", "text": "a"}]
BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": PARTS},
            {"role": "assistant", "tool_calls": [SENT_CALL]},
            {"role": "tool", "content": "1", "tool_call_id": "1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "stop": ["z"],
        "n": 1,
        "max_tokens": 99,
        "reasoning_effort": "low",
        "temperature": 1,
        "model": "a",
    },
    "responses": {
        "input": [
            {"role": "user", "content": PARTS},
            {"type": "reasoning", "id": "1", "content": PARTS},
            {
                "type": "custom_tool_call",
                "call_id": "1",
                "name": "add",
                "input": "a",
                "namespace": "b",
            },
            {"type": "function_call_output", "call_id": "1", "output": "1"},
        ],
        "tools": [{"type": "namespace", "name": "b", "tools": [{"type": "custom", "name": "add"}]}],
        "tool_choice": {"type": "custom", "name": "b__add"},
        "instructions": "a",
        "stream": True,
        "include": [],
        "previous_response_id": None,
    },
    "messages": {
        "messages": [
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": PARTS}],
            },
        ],
        "tools": [{"name": "add", "input_schema": SCHEMA}],
        "system": PARTS,
        "thinking": {"type": "adaptive"},
        "stream": True,
    },
}
WRONG = [None, 7, "\ud800", [[]], {"a": {}}, json.loads("[" * 400 + "]" * 400)]


def places_in(value, place=()):
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in children:
        yield (*place, key)
        yield from places_in(child, (*place, key))


@pytest.mark.parametrize("path", BODIES)
def test_no_damaged_request_is_an_outage(folder, path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUESTS_PER_SECOND", 10**6)
    statuses, script = set(), [call("add", a="1")] * 999
    with open_episode(folder, script, "agent.max_contexts=999", tokens=10**6) as episode:
        connection = http.client.HTTPConnection(urlsplit(episode.url).netloc, timeout=20)
        for *parents, key in places_in(BODIES[path]):
            for value in WRONG:
                body = json.loads(json.dumps(BODIES[path]))
                functools.reduce(operator.getitem, parents, body)[key] = value
                connection.request(
                    "POST", f"/v1/{path}", json.dumps(body), {"X-Api-Key": episode.key}
                )
                with connection.getresponse() as response:
                    assert not episode.trace.failure, (parents, key, value, episode.trace.failure)
                    statuses.add((response.read(), response.status)[1])
    assert statuses == {200, 400}
    json.dumps([episode.trace.exchanges, episode.trace.notes], ensure_ascii=False).encode()
