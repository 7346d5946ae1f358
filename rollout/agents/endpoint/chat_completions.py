"""OpenAI's Chat Completions API."""

import time
import uuid
from collections.abc import Iterator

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
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "stop", "max_tokens", "max_completion_tokens"),
    *("reasoning_effort", "chat_template_kwargs"),
)
DEFAULTS = {"n": 1, "response_format": {"type": "text"}, "modalities": ["text"], "verbosity": "medium"}
# transformers would take these as its own arguments, and one of them runs a template that the request brings.
RESERVED_VARIABLES = {
    *("chat_template", "conversation", "messages", "tools", "documents", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "return_assistant_tokens_mask"),
}


def read(body: Json) -> Chat:
    require_known(body, READ, DEFAULTS)
    variables = effort_variables(body.get("reasoning_effort")) | (body.get("chat_template_kwargs") or {})
    if reserved := RESERVED_VARIABLES & variables.keys():
        raise RefusedError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}.")
    return Chat.of(
        messages=body.get("messages"),
        tools=body.get("tools"),
        variables=variables,
        stop=body.get("stop"),
        max_tokens=body.get("max_tokens")
        if body.get("max_completion_tokens") is None
        else body["max_completion_tokens"],
        **common_options(body, body.get("tool_choice"), body.get("parallel_tool_calls") is not False),
    )


def write(body: Json, reply: Reply) -> Json:
    message, finish = dict(reply.message), "length" if reply.was_cut else "stop"
    if calls := message.get("tool_calls"):
        written = [call | {"function": call["function"] | {"arguments": arguments_text(call)}} for call in calls]
        message |= {"content": message["content"] or None, "tool_calls": written}
        finish = "length" if reply.was_cut else "tool_calls"
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.get("model") or "",
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def events(body: Json, response: Json) -> Iterator[str]:
    common = {name: response[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    [choice] = response["choices"]
    message = choice["message"]
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += [{name: message[name]} for name in ("reasoning_content", "content") if message.get(name)]
    deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(message.get("tool_calls", ()))]
    for delta, finish in [*((delta, None) for delta in deltas), ({}, choice["finish_reason"])]:
        yield event(common | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}, is_named=False)
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        yield event(common | {"choices": [], "usage": response["usage"]}, is_named=False)
    yield "data: [DONE]\n\n"


CHAT_COMPLETIONS = Dialect(read, write, events, openai_error)
