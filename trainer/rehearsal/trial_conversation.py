"""The conversation of the doctor's trial of an agent. It runs in the agent service, which may have no torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollout.agents.chat import Chat
from rollout.agents.conversation import Conversation
from rollout.agents.reading import Reading, read_reply
from rollout.agents.runner import Agents
from rollout.agents.tool_calls import ToolCall
from rollout.batch import Finish
from rollout.engines.base import Request

REPLY_TOKENS, CALLING_REPLIES = 4, 2
EXAMPLE_VALUES = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def build_trial_agents(build: Callable[[Path], Agents], folder: Path) -> Agents:
    agents = build(folder)
    agents.conversation_class = _TrialConversation
    return agents


class _TrialConversation(Conversation):
    """A random model never thinks, calls a tool or ends its turn. This makes it seem to, so that the agent goes on."""

    async def _sample(self, chat: Chat, request: Request) -> Reading:
        tokenizer = self.context.encoder.tokenizer
        short = replace(request, used_tokens=max(request.used_tokens, request.sampling.max_tokens - REPLY_TOKENS))
        completion = await self._submit(short)
        ended = [*completion.token_ids[:-1], *(tokenizer.stop_ids[:1] or completion.token_ids[-1:])]
        completion = replace(completion, token_ids=ended, finish=Finish.STOP)
        reading = read_reply(tokenizer, self.context.parser, chat, request, completion)
        message: dict[str, Any] = {"role": "assistant", "content": reading.reply.text}
        calls = []
        if "think" in str(tokenizer.backend.chat_template):
            message["reasoning_content"] = "Let me see."
        if chat.tools and chat.max_calls != 0 and self.trace.replies < CALLING_REPLIES:
            calls = [_example_call(chat.tools[0]["function"])]
            function = {"name": calls[0].name, "arguments": calls[0].arguments}
            message |= {"tool_calls": [{"id": f"call_{request.seed:x}", "type": "function", "function": function}]}
        return reading._replace(reply=replace(reading.reply, message=message, tool_calls=calls))


def _example_call(function: dict[str, Any]) -> ToolCall:
    parameters = function.get("parameters") or {}
    schemas = {name: parameters.get("properties", {}).get(name, {}) for name in parameters.get("required", ())}
    values = {
        name: (own.get("enum") or [EXAMPLE_VALUES.get(str(own.get("type")), "1")])[0] for name, own in schemas.items()
    }
    return ToolCall(function["name"], values)
