"""What each API that the endpoint speaks must provide, and the rules that they have in common.

Clients add fields with every release. So what is unknown is left out and noted, and only what
would make the model train on another task than the agent meant is refused.
"""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rollout.chat.interface import LimitReachedError, RefusedError, Reply
from rollout.chat.request import Chat
from rollout.chat.streaming import Delta
from rollout.endpoint.stored_items import StoredItems

Json = dict[str, Any]
SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# These concern billing, caching and storage at a provider, so they cannot change a reply.
WITHOUT_EFFECT = (
    *("model", "user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
)
MEDIA = ("input_audio", "audio_url", "video_url", "input_video", "file", "input_file", "document")
ANY_OBJECT = {"type": "object"}


class Dialect(ABC):
    """One request in one API. The methods for a stream yield server-sent events."""

    def __init__(self, body: Json, stored: StoredItems, note: Callable[[str], None]) -> None:
        self.body, self.stored, self._note = body, stored, note
        self.id = uuid.uuid4().hex
        self.created = int(time.time())
        self.model = body.get("model") or ""

    @abstractmethod
    def read(self) -> Chat: ...

    @abstractmethod
    def write(self, replies: list[Reply]) -> Json:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def begin(self, prompt_tokens: int, choices: int) -> Iterator[str]: ...

    @abstractmethod
    def change(self, choice: int, delta: Delta) -> Iterator[str]: ...

    @abstractmethod
    def keep_alive(self) -> Iterator[str]:
        """Yield an event that changes nothing.

        A client's timer does not count comments or pings.
        """

    @abstractmethod
    def end(self, replies: list[Reply]) -> Iterator[str]: ...

    def fail(self, refusal: RefusedError) -> Iterator[str]:
        """End a stream that has begun."""
        yield event(self.error(refusal))

    @staticmethod
    def error(refusal: RefusedError) -> Json:
        """Return an error in the words and codes by which OpenAI's clients recognise it."""
        codes = {
            401: "invalid_api_key",
            404: "unknown_url",
            413: "request_too_large",
            429: "rate_limit_exceeded",
        }
        message, code = str(refusal), codes.get(refusal.status)
        # LiteLLM looks for the first words, LangChain for the next.
        if isinstance(refusal, LimitReachedError):
            message = (
                f"This model's maximum context length is {refusal.limit} tokens. Input tokens "
                f"exceed the configured limit: the request exceeds the context window. {refusal}"
            )
            code = "context_length_exceeded"
        kind = "rate_limit_error" if refusal.status == 429 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def ignore(self, kind: str, name: Any) -> None:
        self._note(f"The agent sends {kind} {name!r:.60}, which the endpoint ignores.")

    def ignore_others(self, fields: Json, known: Collection[str], prefix: str = "") -> None:
        for name, value in fields.items():
            if value and name not in known:
                self.ignore("the field", prefix + name)

    def check_fields(self, read: Collection[str], refused: dict[str, str]) -> None:
        """Note the body's unknown fields.

        `refused` has the cure for each that cannot be ignored.
        """
        for name, cure in refused.items():
            if self.body.get(name):
                raise RefusedError(
                    f"The request sets {name}, which this endpoint cannot honour. {cure}"
                )
        self.ignore_others(
            self.body, (*read, "stream", "stream_options", *SAMPLING, *WITHOUT_EFFECT)
        )

    def chat(self, **fields: Any) -> Chat:
        sampling = {
            name: self.body[name] for name in SAMPLING if self.body.get(name) not in (None, {})
        }
        return Chat.of(sampling=sampling, is_streamable=True, **fields)

    def functions(self, is_function: Callable[[Json], bool]) -> Iterator[Json]:
        """Yield the request's function tools.

        The others run on a provider's servers, or only that provider's models know them.
        """
        for tool in self.body.get("tools") or ():
            if is_function(tool):
                yield tool
            else:
                self.ignore("a tool of the type", tool["type"])

    def tool_options(
        self, mode: Any, names: list[str] | None, tools: list[Json], is_parallel: bool
    ) -> Json:
        """Return a `Chat`'s tools, for a mode of OpenAI's and the tools that the choice names."""
        options: Json = {
            "tools": tools,
            "max_calls": 0 if mode == "none" else None if is_parallel else 1,
        }
        if mode == "required":
            options["forced_tools"] = (
                [tool["function"]["name"] for tool in tools] if names is None else names
            )
        elif names is not None or mode not in (None, "auto", "none"):
            self.ignore("a tool_choice of the type", "allowed_tools" if names is not None else mode)
        return options

    def schema_of(self, form: Json | None) -> Json | None:
        """Return the JSON schema that a response format stands for, in any of the APIs."""
        match form or {"type": "text"}:
            case {"type": "json_schema", "json_schema": dict(own)} | {"type": "json_schema", **own}:
                return own.get("schema") or ANY_OBJECT
            case {"type": "json_object"}:
                return ANY_OBJECT
            case other if other["type"] != "text":
                self.ignore("a response format of the type", other["type"])
        return None

    def content(self, content: Any, role: str) -> Any:
        """Return a message's content with only text and images, in the form of Chat Completions."""
        if not isinstance(content, list):
            return content
        return [own for part in content if (own := self.part(part, role))]

    def part(self, part: Json, role: str) -> Json | None:
        match part:
            case {"type": "image_url" | "input_image"}:
                return {"type": "image_url", "image_url": part.get("image_url")}
            case {"text": str(text)} | {"refusal": str(text)}:
                return {"type": "text", "text": text}
            case {"type": kind} if kind in MEDIA and role == "user":
                # The model would be scored on a question that it has not seen.
                raise RefusedError(
                    f"The model takes text and images, and no part of the type {kind!r}."
                )
        self.ignore("a block of the type", part["type"])
        return None


def function_tool(fields: Json) -> Json:
    """Return a tool in the form that chat templates take."""
    known = ("name", "description", "parameters", "strict")
    function = {
        name: value for name, value in fields.items() if name in known and value is not None
    }
    return {"type": "function", "function": function}


def effort_variables(effort: str | None) -> Json:
    """Return the chat template's variables for a level of reasoning effort."""
    if effort == "none":
        return {"enable_thinking": False}
    return {"reasoning_effort": effort} if effort else {}


def event(data: Json) -> str:
    """Return a server-sent event, named after its `type`. Those of Chat Completions have none."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def arguments_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)
