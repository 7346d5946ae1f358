"""The conversation of the doctor's trial of an agent.

It runs in the agent service, which may have no torch.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollout.batch import Finish
from rollout.chat.conversation import Conversation, Listener
from rollout.chat.draft import Draft
from rollout.chat.interface import Reply
from rollout.chat.reading import Reading, ReplyReader
from rollout.chat.request import WRITTEN_THINKING, Chat, Message
from rollout.chat.tool_calls import ToolCall
from rollout.engines.base import Completion
from rollout.environments.runner import Agents
from rollout.replies import CLOSE, OPEN

REPLY_TOKENS, CALLING_REPLIES = 4, 2
THINKING = "Let me see."
EXAMPLE_VALUES = {
    "string": "1",
    "integer": 1,
    "number": 1,
    "boolean": True,
    "array": [],
    "null": None,
}
DEEPEST_EXAMPLE = 8


def build_trial_agents(build: Callable[[Path], Agents], folder: Path) -> Agents:
    agents = build(folder)
    agents.conversation_class = _TrialConversation
    return agents


class _TrialConversation(Conversation):
    """It samples only a few tokens for each reply, and streams none of them."""

    async def _sample(self, draft: Draft, listener: Listener) -> Reading:
        own, request = draft.reader, draft.reader.request
        draft.reader = _TrialReader(
            own.tokenizer, self.context.parser, own.chat, request, is_open=False
        )
        draft.reader.wants_call = self.trace.replies < CALLING_REPLIES
        listener(draft)
        used = max(request.used_tokens, request.sampling.max_tokens - REPLY_TOKENS)
        request = replace(request, used_tokens=used, constraint=None, streams=False)
        return draft.read(await self._submit(request, draft.add))


class _TrialReader(ReplyReader):
    """A random model never thinks, calls a tool or ends its turn.

    This makes it seem to, so that the agent goes on.
    """

    wants_call = True

    def read(self, completion: Completion) -> Reading:
        last = self.tokenizer.stop_ids[:1] or completion.token_ids[-1:]
        ended = [*completion.token_ids[:-1], *last]
        reading = super().read(replace(completion, token_ids=ended, finish=Finish.STOP))
        schema = self.chat.json_schema
        text = reading.reply.text if schema is None else json.dumps(_example(schema, schema))
        message: Message = {"role": "assistant", "content": text}
        if "think" in str(self.tokenizer.backend.chat_template):
            message["reasoning_content"] = THINKING
        if calls := _example_calls(self.chat, self.wants_call):
            message["tool_calls"] = self.call_messages(calls)
        return reading._replace(reply=replace(reading.reply, message=message, tool_calls=calls))

    def held_message(self, reply: Reply, beginning: str, is_open: bool) -> Message:
        message = reply.message | {"content": beginning + reply.message["content"]}
        if "reasoning_content" in message:
            message[WRITTEN_THINKING] = f"{OPEN}{THINKING}{CLOSE}"
        return message


def _example_calls(chat: Chat, wants_call: bool) -> list[ToolCall]:
    """Call the first tool.

    An agent that then forces a call gets its last, which usually ends it.
    """
    functions = [tool["function"] for tool in chat.tools if chat.max_calls != 0]
    if chat.forced_tools:
        functions = [function for function in functions if function["name"] in chat.forced_tools]
    if not (functions and (wants_call or chat.forced_tools)):
        return []
    function = functions[0 if wants_call else -1]
    schema = (function.get("parameters") or {}) | {"type": "object"}
    return [ToolCall(function["name"], _example(schema, schema))]


def _example(schema: Any, root: dict[str, Any], depth: int = 0) -> Any:
    """Make up a value of a JSON schema."""
    if not isinstance(schema, dict) or depth > DEEPEST_EXAMPLE:
        return "1"
    if "$ref" in schema:
        return _example(
            root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), root, depth + 1
        )
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _example(options[0], root, depth + 1)
    if "const" in schema:
        return schema["const"]
    if values := schema.get("enum"):
        return values[0]
    if schema.get("type") != "object":
        return EXAMPLE_VALUES.get(str(schema.get("type")), "1")
    properties = schema.get("properties", {})
    return {
        name: _example(properties.get(name), root, depth + 1) for name in schema.get("required", ())
    }
