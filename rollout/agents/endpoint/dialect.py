"""What each API that the endpoint speaks must provide, and the rules that they have in common."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollout.agents.chat import Chat
from rollout.agents.interface import LimitReachedError, RefusedError, Reply

Json = dict[str, Any]
SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
# These concern billing, caching and storage at a provider, so they cannot change a reply.
WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control"),
)


@dataclass(frozen=True)
class Dialect:
    """One API's translations."""

    read: Callable[[Json], Chat]
    write: Callable[[Json, Reply], Json]
    """It takes the request's body and the reply, and returns the response's body."""
    events: Callable[[Json, Json], Iterator[str]]
    """It takes both bodies, and yields the response as server-sent events."""
    error: Callable[[RefusedError], Json]


def require_known(body: Json, read: Collection[str], defaults: Mapping[str, Any]) -> None:
    """Refuse each field that would be ignored. One in `defaults` may have that value."""
    for name, value in body.items():
        if name not in (*read, *SAMPLING, *WITHOUT_EFFECT) and value not in (None, False, [], {}, defaults.get(name)):
            raise RefusedError(
                f"The request sets {name:.60} to {value!r:.100}, which this endpoint cannot honour. Remove it."
            )


def common_options(body: Json, tool_choice: Any, is_parallel: bool) -> Json:
    """Return the fields of a `Chat` that all APIs express alike."""
    if tool_choice not in (None, "auto", "none"):
        raise RefusedError("tool_choice can be auto or none. A call that was forced would not be the model's choice.")
    return {
        "max_calls": 0 if tool_choice == "none" else None if is_parallel else 1,
        "sampling": {name: body[name] for name in SAMPLING if body.get(name) is not None},
    }


def effort_variables(effort: str | None) -> Json:
    """Return the chat template's variables for one of OpenAI's levels of reasoning effort."""
    return {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort} if effort else {}


def event(data: Json, is_named: bool = True) -> str:
    return (f"event: {data['type']}\n" if is_named else "") + f"data: {json.dumps(data)}\n\n"


def arguments_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def openai_error(error: RefusedError) -> Json:
    """Return an error in the words and with the codes by which OpenAI's clients recognise it."""
    codes = {401: "invalid_api_key", 404: "unknown_url", 413: "request_too_large", 429: "rate_limit_exceeded"}
    message, code = str(error), codes.get(error.status)
    if isinstance(error, LimitReachedError):
        message = f"This model's maximum context length is {error.limit} tokens. {error}"
        code = "context_length_exceeded"
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
