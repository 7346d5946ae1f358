"""OpenAI's Chat Completions API."""

from collections.abc import Iterator

from rollout.chat.interface import RefusedError, Reply
from rollout.chat.request import Chat
from rollout.chat.streaming import Delta
from rollout.endpoint.dialect import Dialect, Json, arguments_text, effort_variables, event

READ = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stop"),
    *("max_tokens", "max_completion_tokens", "n", "logprobs", "top_logprobs", "reasoning_effort"),
    *("chat_template_kwargs", "continue_final_message"),
)
MESSAGE_FIELDS = (
    *("role", "content", "reasoning_content", "reasoning", "tool_calls", "tool_call_id"),
    # These have no effect. The first three are what clients add to a reply that they send back.
    *("parsed", "annotations", "provider_specific_fields", "name", "cache_control"),
)
REFUSED = {"functions": "Send them as tools."} | dict.fromkeys(
    ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
    "Send a JSON schema as response_format.",
)
# transformers would take these as its own arguments, and one of them runs a template that the
# request brings.
RESERVED_VARIABLES = {
    *("chat_template", "conversation", "messages", "tools", "documents", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "return_assistant_tokens_mask"),
}


class ChatCompletions(Dialect):
    """A request for one or several choices."""

    def read(self) -> Chat:
        body = self.body
        self.check_fields(READ, REFUSED)
        given = body.get("chat_template_kwargs") or {}
        variables = effort_variables(body.get("reasoning_effort")) | given
        if reserved := RESERVED_VARIABLES & variables.keys():
            raise RefusedError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}.")
        limits = (body.get(name) for name in ("max_completion_tokens", "max_tokens"))
        is_parallel = body.get("parallel_tool_calls") is not False
        tools = self.functions(lambda tool: tool.get("type", "function") == "function")
        chat = self.chat(
            messages=list(map(self._message, body["messages"])),
            variables=variables,
            stop=body.get("stop"),
            max_tokens=next((limit for limit in limits if limit is not None), None),
            n=body.get("n"),
            top_log_probs=body.get("top_logprobs") or (0 if body.get("logprobs") else None),
            json_schema=self.schema_of(body.get("response_format")),
            continues=bool(body.get("continue_final_message")),
            **self.tool_options(*_choice(body.get("tool_choice")), list(tools), is_parallel),
        )
        if chat.continues and chat.messages[-1]["role"] != "assistant":
            raise RefusedError("continue_final_message needs a last message of the role assistant.")
        return chat

    def _message(self, message: Json) -> Json:
        self.ignore_others(message, MESSAGE_FIELDS, "messages[].")
        return message | {"content": self.content(message.get("content"), message["role"])}

    def write(self, replies: list[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            message = dict(reply.message)
            if calls := message.get("tool_calls"):
                message |= {
                    "content": message["content"] or None,
                    "tool_calls": list(map(_call, calls)),
                }
            has_log_probs = self.body.get("logprobs") or self.body.get("top_logprobs")
            choices.append(
                {
                    "index": index,
                    "message": message,
                    "finish_reason": _finish(reply),
                    "logprobs": {"content": reply.log_probs} if has_log_probs else None,
                }
            )
        return self._body("chat.completion", choices=choices, usage=_usage(replies))

    def begin(self, prompt_tokens: int, choices: int) -> Iterator[str]:
        for index in range(choices):
            yield self._chunk(index, {"role": "assistant", "content": ""})

    def change(self, choice: int, delta: Delta) -> Iterator[str]:
        match delta.kind:
            case "thinking":
                yield self._chunk(choice, {"reasoning_content": delta.value})
            case "text":
                yield self._chunk(choice, {"content": delta.value})
            case "call":
                yield self._chunk(
                    choice, {"tool_calls": [_call(delta.value) | {"index": delta.number}]}
                )
            case "log_probs":
                yield self._chunk(choice, {}, logprobs={"content": delta.value})

    def keep_alive(self) -> Iterator[str]:
        yield self._chunk(0, {})

    def end(self, replies: list[Reply]) -> Iterator[str]:
        for index, reply in enumerate(replies):
            yield self._chunk(index, {}, finish_reason=_finish(reply))
        options = self.body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            yield event(self._body("chat.completion.chunk", choices=[], usage=_usage(replies)))
        yield "data: [DONE]\n\n"

    def _chunk(self, index: int, delta: Json, **fields: object) -> str:
        choice = {"index": index, "delta": delta, "finish_reason": None, **fields}
        return event(self._body("chat.completion.chunk", choices=[choice]))

    def _body(self, kind: str, **fields: object) -> Json:
        return {
            "id": f"chatcmpl-{self.id}",
            "created": self.created,
            "model": self.model,
            "object": kind,
            **fields,
        }


def _choice(choice: object) -> tuple[object, list[str] | None]:
    """Return the mode of a tool choice, and the tools that it names."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}:
            return mode, [tool[tool["type"]]["name"] for tool in tools]
        case {"function": {"name": name}} | {"custom": {"name": name}}:
            return "required", [name]
        case {"type": mode}:
            return mode, None
    return choice, None


def _call(call: Json) -> Json:
    return call | {"function": call["function"] | {"arguments": arguments_text(call)}}


def _finish(reply: Reply) -> str:
    if reply.was_cut:
        return "length"
    return "tool_calls" if "tool_calls" in reply.message else "stop"


def _usage(replies: list[Reply]) -> Json:
    prompt, sampled = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
