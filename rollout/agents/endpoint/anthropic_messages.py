"""Anthropic's Messages API."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from rollout.agents.chat import Chat
from rollout.agents.endpoint.dialect import Dialect, Json, common_options, event, require_known
from rollout.agents.interface import LimitReachedError, RefusedError, Reply

READ = ("messages", "system", "tools", "tool_choice", "stop_sequences", "max_tokens", "thinking")
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


def read(body: Json) -> Chat:
    require_known(body, READ, {})
    messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    messages += [own for message in body["messages"] for own in _messages(message)]
    choice, thinking = body.get("tool_choice") or {}, body.get("thinking")
    return Chat.of(
        messages=messages,
        tools=list(map(_tool, body.get("tools") or ())),
        variables=thinking and {"enable_thinking": thinking["type"] != "disabled"},
        stop=body.get("stop_sequences"),
        max_tokens=body.get("max_tokens"),
        continues=messages[-1]["role"] == "assistant",
        **common_options(body, choice.get("type"), not choice.get("disable_parallel_tool_use")),
    )


def _tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise RefusedError(
            f"The tool {tool.get('name')!r:.60} has no input_schema. Anthropic's own tools are not offered."
        )
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _messages(message: Json) -> Iterator[Json]:
    """Yield one message in OpenAI's form for each tool result, and then one for the rest."""
    rest: Json = {"role": message["role"], "content": [], "tool_calls": [], "reasoning_content": ""}
    blocks = _blocks(message["content"])
    for block in blocks:
        match block["type"]:
            case "tool_result":
                content = list(map(_part, _blocks(block.get("content") or "")))
                yield {"role": "tool", "content": content, "tool_call_id": block["tool_use_id"]}
            case "tool_use":
                rest["tool_calls"].append(
                    {"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}}
                )
            case "thinking":
                rest["reasoning_content"] += block["thinking"]
            case _:
                rest["content"].append(_part(block))
    if not blocks or any(block["type"] != "tool_result" for block in blocks):
        yield rest


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part(block: Json) -> Json:
    if block["type"] != "image":
        return block
    source = block["source"]
    url = f"data:{source['media_type']};base64,{source['data']}" if source["type"] == "base64" else ""
    return {"type": "image_url", "image_url": {"url": url}}


def write(body: Json, reply: Reply) -> Json:
    message, calls = reply.message, reply.message.get("tool_calls", ())
    blocks: list[Json] = []
    if thinking := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": thinking, "signature": "unsigned"})
    if message["content"] or not calls:
        blocks.append({"type": "text", "text": message["content"]})
    for call in calls:
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    reason = "max_tokens" if reply.was_cut else "tool_use" if calls else "stop_sequence" if reply.stop else "end_turn"
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": body.get("model") or "",
        "content": blocks,
        "stop_reason": reason,
        "stop_sequence": reply.stop,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }


def events(body: Json, response: Json) -> Iterator[str]:
    ending, usage = {name: response[name] for name in ("stop_reason", "stop_sequence")}, response["usage"]
    opening: Json = response | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield event({"type": "message_start", "message": opening})
    for index, block in enumerate(response["content"]):
        kind = block["type"]
        empty: Json = {kind: ""}
        delta = {"type": f"{kind}_delta", kind: block.get(kind)}
        if kind == "tool_use":
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
        yield event({"type": "content_block_delta", "index": index, "delta": delta})
        yield event({"type": "content_block_stop", "index": index})
    yield event({"type": "message_delta", "delta": ending, "usage": usage})
    yield event({"type": "message_stop"})


def error(refusal: RefusedError) -> Json:
    message = str(refusal)
    if isinstance(refusal, LimitReachedError):  # Agents recognise a full context by these words.
        message = f"prompt is too long: {refusal.tokens} tokens > {refusal.limit} maximum. {refusal}"
    return {
        "type": "error",
        "error": {"type": ERROR_TYPES.get(refusal.status, "invalid_request_error"), "message": message},
    }


ANTHROPIC_MESSAGES = Dialect(read, write, events, error)
