"""Anthropic's Messages API, which Claude Code uses."""

import json
from collections.abc import Iterator
from typing import Any

from rollout.chat.interface import LimitReachedError, RefusedError, Reply
from rollout.chat.request import Chat
from rollout.chat.streaming import Delta, parts_of
from rollout.endpoint.dialect import Dialect, Json, effort_variables, event, function_tool

READ = (
    *("messages", "system", "tools", "tool_choice", "stop_sequences", "max_tokens", "thinking"),
    *("output_config", "output_format"),
)
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# Claude Code begins its system prompt with such a block. It varies, so no two contexts would share
# a prefix.
BILLING_BLOCK = "x-anthropic-billing-header:"
SIGNATURE = "unsigned"
NO_ENDING = {"stop_reason": None, "stop_sequence": None}


class AnthropicMessages(Dialect):
    """A request for one message."""

    _index = -1
    """The index of the block that was streamed last."""
    _open: str | None = None
    """That block's type, while more may follow."""

    def read(self) -> Chat:
        body = self.body
        self.check_fields(READ, {})
        given = [{"role": "system", "content": body.get("system") or []}, *body["messages"]]
        messages = [own for message in given for own in self._messages(message)]
        choice, output = body.get("tool_choice") or {}, body.get("output_config") or {}
        self.ignore_others(output, ("effort", "format"), "output_config.")
        variables = effort_variables(output.get("effort"))
        if thinking := body.get("thinking"):
            variables["enable_thinking"] = thinking["type"] != "disabled"
        mode = "required" if choice.get("type") in ("any", "tool") else choice.get("type")
        names = [choice["name"]] if choice.get("type") == "tool" else None
        return self.chat(
            messages=messages,
            variables=variables,
            stop=body.get("stop_sequences"),
            max_tokens=body.get("max_tokens"),
            json_schema=self.schema_of(output.get("format") or body.get("output_format")),
            continues=messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
            **self.tool_options(
                mode, names, self._tools(), not choice.get("disable_parallel_tool_use")
            ),
        )

    def _tools(self) -> list[Json]:
        # The fields keep their order, in which a template writes them.
        names = {"input_schema": "parameters"}
        return [
            function_tool({names.get(name, name): value for name, value in tool.items()})
            for tool in self.functions(lambda tool: "input_schema" in tool)
        ]

    def _messages(self, message: Json) -> Iterator[Json]:
        """Yield one message in OpenAI's form for each tool result, and then one for the rest."""
        role, blocks = message["role"], _blocks(message["content"])
        rest: Json = {"role": role, "content": [], "tool_calls": [], "reasoning_content": ""}
        for block in blocks:
            match block["type"]:
                case "tool_result":
                    content = self.content(_blocks(block.get("content") or ""), "tool")
                    yield {"role": "tool", "content": content, "tool_call_id": block["tool_use_id"]}
                case "tool_use":
                    function = {"name": block["name"], "arguments": block["input"]}
                    rest["tool_calls"].append({"id": block["id"], "function": function})
                case "thinking":
                    rest["reasoning_content"] += block["thinking"]
                case _:
                    rest["content"] += self.content([block], role)
        if rest["content"] or role == "assistant" or (role != "system" and not blocks):
            yield rest

    def part(self, part: Json, role: str) -> Json | None:
        match part:
            case {"text": str(text)} if role == "system" and text.startswith(BILLING_BLOCK):
                rest = text.partition("\n")[2]
                return {"type": "text", "text": rest} if rest.strip() else None
            case {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}:
                return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
            case {"type": "image"}:
                # It is not in base64, so reading the messages refuses it and says why.
                return {"type": "image_url", "image_url": {"url": ""}}
            case {"type": "document", "source": {"type": "text", "data": text}}:
                return {"type": "text", "text": text}
            case {"type": "search_result", "content": blocks}:
                return {"type": "text", "text": "\n".join(block["text"] for block in blocks)}
            case {"type": "tool_reference", "tool_name": name}:
                # The request's tools have its definition.
                return {"type": "text", "text": name}
        return super().part(part, role)

    def write(self, replies: list[Reply]) -> Json:
        [reply] = replies
        return self._message(list(map(_block, parts_of(reply))), _ending(reply), _usage(reply))

    def begin(self, prompt_tokens: int, choices: int) -> Iterator[str]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        yield event({"type": "message_start", "message": self._message([], NO_ENDING, usage)})

    def change(self, choice: int, delta: Delta) -> Iterator[str]:
        block = _block(delta)
        kind = block["type"]
        if kind != self._open:
            yield from self._close_block()
            self._index, self._open = self._index + 1, kind
            empty: Json = {"input": {}} if kind == "tool_use" else {kind: ""}
            yield event(
                {
                    "type": "content_block_start",
                    "index": self._index,
                    "content_block": block | empty,
                }
            )
        if kind == "tool_use":
            # A call arrives whole, so its block ends at once.
            yield self._delta(type="input_json_delta", partial_json=json.dumps(block["input"]))
            yield from self._close_block()
        else:
            yield self._delta(type=f"{kind}_delta", **{kind: delta.value})

    def keep_alive(self) -> Iterator[str]:
        if self._open:
            yield self._delta(type=f"{self._open}_delta", **{self._open: ""})
        else:
            yield event(
                {"type": "message_delta", "delta": NO_ENDING, "usage": {"output_tokens": 0}}
            )

    def end(self, replies: list[Reply]) -> Iterator[str]:
        yield from self._close_block()
        yield event(
            {"type": "message_delta", "delta": _ending(replies[0]), "usage": _usage(replies[0])}
        )
        yield event({"type": "message_stop"})

    @staticmethod
    def error(refusal: RefusedError) -> Json:
        message = str(refusal)
        # Agents recognise a full context by these words.
        if isinstance(refusal, LimitReachedError):
            message = (
                f"prompt is too long: {refusal.tokens} tokens > {refusal.limit} maximum. {refusal}"
            )
        kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _message(self, blocks: list[Json], ending: Json, usage: Json) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            **ending,
            "usage": usage,
        }

    def _delta(self, **delta: str) -> str:
        return event({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _close_block(self) -> Iterator[str]:
        if self._open == "thinking":  # Some clients drop thinking whose signature was not streamed.
            yield self._delta(type="signature_delta", signature=SIGNATURE)
        if self._open:
            self._open = None
            yield event({"type": "content_block_stop", "index": self._index})


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _block(delta: Delta) -> Json:
    if delta.kind == "thinking":
        return {"type": "thinking", "thinking": delta.value, "signature": SIGNATURE}
    if delta.kind == "text":
        return {"type": "text", "text": delta.value}
    function = delta.value["function"]
    return {
        "type": "tool_use",
        "id": delta.value["id"],
        "name": function["name"],
        "input": function["arguments"],
    }


def _ending(reply: Reply) -> Json:
    reason = "stop_sequence" if reply.stop else "end_turn"
    if "tool_calls" in reply.message:
        reason = "tool_use"
    return {"stop_reason": "max_tokens" if reply.was_cut else reason, "stop_sequence": reply.stop}


def _usage(reply: Reply) -> Json:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens}
