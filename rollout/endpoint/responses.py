"""OpenAI's Responses API, which Codex, the Agents SDK, pydantic-ai and dspy use."""

import itertools
from collections.abc import Iterator
from typing import Any

from rollout.chat.interface import RefusedError, Reply
from rollout.chat.request import Chat
from rollout.chat.streaming import Delta, parts_of
from rollout.endpoint.dialect import Dialect, Json, effort_variables, event
from rollout.endpoint.response_tools import ResponseTools, call_of, flat_name

READ = (
    *("input", "instructions", "previous_response_id", "tools", "additional_tools", "tool_choice"),
    *("parallel_tool_calls", "max_output_tokens", "reasoning", "text", "include", "top_logprobs"),
)
REFUSED = {
    "conversation": "Send the whole history, or previous_response_id.",
    "prompt": "Send the prompt's text as instructions.",
}
ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
CALL_EVENTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class Responses(Dialect):
    """A request for one response."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tools = ResponseTools(self)
        self._inputs: list[Json] = []
        self._numbers = itertools.count()
        self._index = -1
        """The index of the item that was streamed last."""
        self._open: Delta | None = None
        """That item's kind and its pieces, while more may follow."""
        self._place: Json = {}
        self._log_probs: list[Json] = []
        self._sent_log_probs = 0

    def read(self) -> Chat:
        body = self.body
        self.check_fields(
            READ if body.get("truncation") == "auto" else (*READ, "truncation"), REFUSED
        )
        reasoning, text = body.get("reasoning") or {}, body.get("text") or {}
        self.ignore_others(reasoning, ("effort", "summary"), "reasoning.")
        self.ignore_others(text, ("format",), "text.")
        self._tools.add([*(body.get("tools") or ()), *(body.get("additional_tools") or ())])
        instructions = body.get("instructions")
        messages = [{"role": "system", "content": instructions}] if instructions else []
        self._inputs = self._input_items()
        for item in self._inputs:
            self._add_item(messages, item)
        has_log_probs = "message.output_text.logprobs" in (body.get("include") or ())
        tools = [*self._tools.functions.values()]
        is_parallel = body.get("parallel_tool_calls") is not False
        return self.chat(
            messages=messages,
            variables=effort_variables(reasoning.get("effort")),
            max_tokens=body.get("max_output_tokens"),
            top_log_probs=body.get("top_logprobs") or (0 if has_log_probs else None),
            json_schema=self.schema_of(text.get("format")),
            continues=False,
            **self.tool_options(*_choice(body.get("tool_choice")), tools, is_parallel),
        )

    def _input_items(self) -> list[Json]:
        """Return the whole history, with what the request only refers to."""
        given, previous = self.body.get("input") or [], self.body.get("previous_response_id")
        items = list(self.stored.items("response", previous)) if previous else []
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            kind = item.get("type") or ("message" if "role" in item else "item_reference")
            is_bare_thinking = kind == "reasoning" and not item.get("content")
            is_stored_thinking = is_bare_thinking and ("item", item.get("id")) in self.stored.by_id
            if kind == "item_reference" or is_stored_thinking:
                items += self.stored.items("item", item["id"])
            else:
                items.append(item | {"type": kind})
        return items

    def _add_item(self, messages: list[Json], item: Json) -> None:
        """Add an item to the messages.

        One reply's thinking, text and calls are items of their own, in that order.
        """

        def reply_without(*later_fields: str) -> Json:
            is_in_reply = messages and messages[-1]["role"] == "assistant"
            if not is_in_reply or messages[-1].keys() & later_fields:
                messages.append({"role": "assistant"})
            return messages[-1]

        match item["type"]:
            case "message" if item["role"] == "assistant":
                content = self.content(item["content"], "assistant")
                reply_without("content", "tool_calls")["content"] = content
            case "message":
                messages.append(
                    {"role": item["role"], "content": self.content(item["content"], item["role"])}
                )
            case "reasoning":
                thinking = "".join(part["text"] for part in item.get("content") or ())
                reply = reply_without("reasoning_content", "content", "tool_calls")
                reply["reasoning_content"] = thinking
            case "function_call" | "custom_tool_call":
                reply_without().setdefault("tool_calls", []).append(call_of(item))
            case "function_call_output" | "custom_tool_call_output":
                content = self.content(item["output"], "tool")
                messages.append(
                    {"role": "tool", "content": content, "tool_call_id": item["call_id"]}
                )
            case "additional_tools" | "tool_search_output":
                self._tools.add(item["tools"])
            case kind:
                self.ignore("an item of the type", kind)

    def write(self, replies: list[Reply]) -> Json:
        [reply] = replies
        output = [
            self._item(index, delta, reply.log_probs) for index, delta in enumerate(parts_of(reply))
        ]
        self.stored.add(
            f"resp_{self.id}", None if self.body.get("store") is False else self._inputs, output
        )
        usage = {
            "input_tokens": reply.prompt_tokens,
            "output_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return self._unfinished() | {
            "status": "incomplete" if reply.was_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.was_cut else None,
            "output": output,
            "usage": usage,
        }

    def begin(self, prompt_tokens: int, choices: int) -> Iterator[str]:
        yield self._event("created", response=self._unfinished())

    def change(self, choice: int, delta: Delta) -> Iterator[str]:
        if delta.kind == "log_probs":
            # They go out with the next piece of text.
            self._log_probs += delta.value
            return
        if not self._open or self._open.kind != delta.kind:
            yield from self._close_item()
            self._index += 1
            yield from self._whole_call(delta) if delta.kind == "call" else self._open_item(delta)
        if self._open:
            self._open.value.append(delta.value)
            kind, log_probs = "reasoning_text", []
            if delta.kind == "text":
                kind, log_probs = "output_text", self._log_probs[self._sent_log_probs :]
                self._sent_log_probs = len(self._log_probs)
            yield self._event(f"{kind}.delta", **self._place, delta=delta.value, logprobs=log_probs)

    def keep_alive(self) -> Iterator[str]:
        yield self._event("in_progress", response=self._unfinished() | {"tools": []})

    def end(self, replies: list[Reply]) -> Iterator[str]:
        yield from self._close_item()
        # This also stores the response, which must happen before the client learns that it is done.
        response = self.write(replies)
        yield self._event(response["status"], response=response)

    def fail(self, refusal: RefusedError) -> Iterator[str]:
        error = {"code": "invalid_prompt", "message": str(refusal)}
        yield self._event(
            "failed", response=self._unfinished() | {"status": "failed", "error": error}
        )

    def _open_item(self, delta: Delta) -> Iterator[str]:
        self._open, item = Delta(delta.kind, []), self._item(self._index, Delta(delta.kind, ""), [])
        self._place = {"output_index": self._index, "item_id": item["id"], "content_index": 0}
        empty = item | {"content": [], "status": "in_progress"}
        yield self._event("output_item.added", output_index=self._index, item=empty)
        yield self._event("content_part.added", **self._place, part=item["content"][0])

    def _close_item(self) -> Iterator[str]:
        if not self._open:
            return
        item = self._item(
            self._index, Delta(self._open.kind, "".join(self._open.value)), self._log_probs
        )
        [part], self._open = item["content"], None
        log_probs = part.get("logprobs", [])
        yield self._event(
            f"{part['type']}.done", **self._place, text=part["text"], logprobs=log_probs
        )
        yield self._event("content_part.done", **self._place, part=part)
        yield self._event("output_item.done", output_index=self._index, item=item)

    def _whole_call(self, delta: Delta) -> Iterator[str]:
        item = self._item(self._index, delta, [])
        kind, field = CALL_EVENTS[item["type"]]
        place = {"output_index": self._index, "item_id": item["id"]}
        empty = item | {field: "", "status": "in_progress"}
        yield self._event("output_item.added", output_index=self._index, item=empty)
        yield self._event(f"{kind}.delta", **place, delta=item[field])
        yield self._event(f"{kind}.done", **place, **{field: item[field]}, name=item["name"])
        yield self._event("output_item.done", output_index=self._index, item=item)

    def _item(self, index: int, delta: Delta, log_probs: list[Json]) -> Json:
        item: Json
        if delta.kind == "thinking":
            item = {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": delta.value}],
            }
        elif delta.kind == "text":
            part = {
                "type": "output_text",
                "text": delta.value,
                "annotations": [],
                "logprobs": log_probs,
            }
            item = {"type": "message", "role": "assistant", "content": [part]}
        else:
            item = self._tools.item(delta.value)
        return item | {"id": f"{ID_PREFIXES[item['type']]}_{self.id}{index}", "status": "completed"}

    def _unfinished(self) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": self.body.get("parallel_tool_calls") is not False,
            "tool_choice": self.body.get("tool_choice") or "auto",
            "tools": self.body.get("tools") or [],
            "usage": None,
        }

    def _event(self, kind: str, /, **fields: Any) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})


def _choice(choice: object) -> tuple[object, list[str] | None]:
    """Return the mode of a tool choice, and the tools that it names."""

    def name_of(tool: Json) -> str:
        return flat_name(tool.get("name") or tool["type"], tool.get("namespace"))

    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": tools}:
            return mode, list(map(name_of, tools))
        case dict():
            return "required", [name_of(choice)]
    return choice, None
