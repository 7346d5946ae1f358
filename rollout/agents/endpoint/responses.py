"""OpenAI's Responses API, which the Agents SDK uses by default. Each request must hold its whole history."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from rollout.agents.chat import Chat
from rollout.agents.endpoint.dialect import (
    Dialect,
    Json,
    arguments_text,
    common_options,
    effort_variables,
    event,
    openai_error,
    require_known,
)
from rollout.agents.interface import RefusedError, Reply

READ = (
    "input",
    "instructions",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "max_output_tokens",
    "reasoning",
    "text",
)


def read(body: Json) -> Chat:
    require_known(body, READ, {"truncation": "disabled", "include": ["reasoning.encrypted_content"]})
    if ((body.get("text") or {}).get("format") or {}).get("type", "text") != "text":
        raise RefusedError("text.format cannot be enforced. Ask for the format in the prompt, and parse the reply.")
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    for item in items:
        _add_item(messages, item)
    return Chat.of(
        messages=messages,
        tools=[{"type": tool["type"], "function": _without(tool, "type")} for tool in body.get("tools") or ()],
        variables=effort_variables((body.get("reasoning") or {}).get("effort")),
        max_tokens=body.get("max_output_tokens"),
        **common_options(body, body.get("tool_choice"), body.get("parallel_tool_calls") is not False),
    )


def _without(fields: Json, name: str) -> Json:
    return {key: value for key, value in fields.items() if key != name}


def _add_item(messages: list[Json], item: Json) -> None:
    """Add an item to the messages. One reply's thinking, text and calls are items of their own, in that order."""

    def reply_without(*later_fields: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & later_fields:
            messages.append({"role": "assistant"})
        return messages[-1]

    match item.get("type", "message"):
        case "message" if item["role"] == "assistant":
            reply_without("content", "tool_calls")["content"] = _content(item["content"])
        case "message":
            messages.append({"role": item["role"], "content": _content(item["content"])})
        case "reasoning":
            thinking = "".join(part["text"] for part in item.get("content") or ())
            reply_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = thinking
        case "function_call":
            call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
            reply_without().setdefault("tool_calls", []).append(call)
        case "function_call_output":
            messages.append({"role": "tool", "content": _content(item["output"]), "tool_call_id": item["call_id"]})
        case kind:
            raise RefusedError(f"The input holds an item of the type {kind!r:.60}, which this endpoint cannot honour.")


def _content(content: Any) -> Any:
    kinds = {"input_text": "text", "output_text": "text", "input_image": "image_url"}
    return (
        content
        if isinstance(content, str)
        else [part | {"type": kinds.get(part["type"], part["type"])} for part in content]
    )


def write(body: Json, reply: Reply) -> Json:
    message, calls = reply.message, reply.message.get("tool_calls", ())
    items: list[Json] = []
    if thinking := message.get("reasoning_content"):
        items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thinking}]})
    if message["content"] or not calls:
        part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        items.append({"type": "message", "role": "assistant", "content": [part]})
    for call in calls:
        name, arguments = call["function"]["name"], arguments_text(call)
        items.append({"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments})
    usage = {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens}
    details = {
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body.get("model") or "",
        "status": "incomplete" if reply.was_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.was_cut else None,
        "output": [item | {"id": f"item_{uuid.uuid4().hex}", "status": "completed"} for item in items],
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": usage | details | {"total_tokens": sum(usage.values())},
    }


def events(body: Json, response: Json) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_changes(response)):
        yield event({"type": f"response.{kind}", "sequence_number": number, **fields})


def _changes(response: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if "arguments" in item else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if "arguments" in item:
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
        for part in item.get("content", ()):
            place |= {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


RESPONSES = Dialect(read, write, events, openai_error)
