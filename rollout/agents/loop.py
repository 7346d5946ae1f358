"""The conversation as an agent loop sees it: a current context to add to, and the run's tools."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any, Protocol

from config.schema import MultiTurnConfig
from config.secrets import redacted
from rollout.agents.chat import Chat, Message, read_messages
from rollout.agents.conversation import Conversation
from rollout.agents.history import Turn
from rollout.agents.interface import MAX_REQUEST_BYTES, LimitReachedError, RefusedError, Reply, ToolOutput, with_images
from rollout.agents.tool_calls import ToolCall

TRUNCATION_MARK = "...(truncated)..."


class Tools(Protocol):
    """The tools that a conversation can call."""

    async def call(
        self, name: str, arguments: dict[str, Any], episode: dict[str, Any]
    ) -> tuple[str, list[str], float, str | None, dict[str, Any]]:
        """Return the tool's text, its images, a reward, one of `FAULTS` or None, and the episode's fields.

        It never raises.
        """

    def forget(self, episode_id: str) -> None:
        """Free the state that an episode's tools have kept."""

    def close(self) -> None:
        """Stop the processes that run the tools."""


class LoopConversation:
    """The agent service's side of the methods that docs/api.md lists for `conversation`."""

    def __init__(
        self, conversation: Conversation, tools: Tools, restart_clock: Callable[[], None] = lambda: None
    ) -> None:
        self._restart_clock = restart_clock
        self.conversation, self._tools, self._id = conversation, tools, uuid.uuid4().hex
        self._turn: Turn | None = None
        self._is_generating = False
        self._restart_messages: list[Message] | None = None
        self._added_messages: list[Message] = []
        self._added_bytes = 0

    def has_turns_left(self) -> bool:
        return self.conversation.has_turns_left

    def add(self, role: str, content: Any) -> None:
        """Add a message for the next reply to answer. Any role that the chat template knows is allowed."""
        [message] = read_messages([{"role": "user", "content": content}])
        self._added_bytes += len(str(message))
        if self._added_bytes > MAX_REQUEST_BYTES:
            raise RefusedError(f"The added messages have more than {MAX_REQUEST_BYTES:,} bytes.")
        self._added_messages.append(message | {"role": role})

    def restart(self, messages: list[dict[str, Any]]) -> None:
        """Replace the context: the next reply sees these messages, and nothing earlier."""
        read = read_messages([message | {"role": "user"} for message in messages])
        self._restart_messages = [
            message | own | {"role": message["role"]} for message, own in zip(messages, read, strict=True)
        ]
        self._added_messages, self._added_bytes = [], 0

    def add_reward(self, reward: Any) -> None:
        self.conversation.add_reward(reward)

    def expect_rewards(self) -> None:
        self.conversation.trace.rewards_turns = True

    async def generate(self, messages: Any = None, tools: Any = None, **options: Any) -> Reply:
        """Sample the next reply of the current context or, without changing that, the reply to `messages`."""
        conversation = self.conversation
        with conversation.handling_request():
            chat = Chat.of(messages=[{"role": "user"}] if messages is None else messages, tools=tools, **options)
            if tools is None and conversation.row.get("uses_tools"):
                chat.tools = conversation.schemas
            return await (self._next_reply(chat) if messages is None else conversation.complete(chat))

    async def _next_reply(self, chat: Chat) -> Reply:
        """Answer the current context. Only the options of `chat` are read."""
        if self._is_generating:
            raise RefusedError("A context gets one reply at a time. For several at once, pass `messages`.")
        if not self.has_turns_left():
            raise LimitReachedError("The episode has no turn or token left.")
        self._is_generating, added = True, list(self._added_messages)
        chat.messages = [*(self._restart_messages or ()), *added]
        try:
            if self._restart_messages is None:
                reply, self._turn = await self.conversation.extend(self._turn, added, chat)
            else:
                reply, self._turn = await self.conversation.restart(chat.messages, chat)
        finally:
            self._is_generating = False
        self._restart_messages, self._added_messages, self._added_bytes = None, [], 0
        return reply

    async def call_tool(self, call: ToolCall) -> ToolOutput:
        """Run a tool call and return its output, truncated to the limit. A failure becomes a message for the model."""
        trace, names = self.conversation.trace, [schema["function"]["name"] for schema in self.conversation.schemas]
        images, reward = list[str](), 0.0
        fault: str | None
        if problem := call.problem(names):
            text, fault = problem
        else:
            text, images, reward, fault, fields = await self._tools.call(call.name, call.arguments, self._agent_data())
            trace.extra_fields = trace.extra_fields if fault else fields
        self.count_call(fault, reward)
        text = f"Error: {redacted(text)}" if fault else text  # An error may quote a URL with its key.
        return ToolOutput(_truncated(text, self.conversation.context.limits), images)

    def count_call(self, fault: str | None, reward: float = 0.0) -> None:
        self.conversation.trace.tool_rewards.append(reward)
        if fault:
            self.conversation.trace.faults[fault] += 1

    def keep_environment(self, attributes: dict[str, Any]) -> None:
        self.conversation.trace.extra_fields["environment"] = attributes

    def wait_in_line(self, note: str) -> None:
        """Say why the agent is waiting for its turn, and keep that time from counting towards its timeout."""
        self.conversation.trace.note(note)
        self._restart_clock()

    def close(self) -> None:
        self._tools.forget(self._id)

    def _agent_data(self) -> dict[str, Any]:
        """Return what verl tells a tool about its episode."""
        trace, row = self.conversation.trace, self.conversation.row
        return {
            "request_id": self._id,
            "messages": [*([] if trace.is_restarted else row["messages"]), *trace.messages],
            "tools_kwargs": row["extra_info"].get("tools_kwargs") or {},
            "extra_fields": trace.extra_fields,
            "assistant_turns": trace.replies,
            "user_turns": trace.inputs,
            "tool_rewards": trace.tool_rewards,
            "image_data": None,
            "video_data": None,
        }


async def use_tools(loop: LoopConversation, calls_per_turn: int) -> None:
    """Run the built-in agent loop: generate, and answer tool calls, until a reply has none or the turns run out."""
    reply = await loop.generate()
    while reply.tool_calls and calls_per_turn and loop.has_turns_left():
        for output in await asyncio.gather(*map(loop.call_tool, reply.tool_calls[:calls_per_turn])):
            loop.add("tool", with_images(output, output.images))
        reply = await loop.generate()


def _truncated(text: str, limits: MultiTurnConfig) -> str:
    text, limit = text.encode(errors="replace").decode(), limits.max_tool_response_length
    side = limits.tool_response_truncate_side
    head = limit if side in ("keep_start", "left") else 0 if side in ("keep_end", "right") else limit // 2
    return text if len(text) <= limit else text[:head] + TRUNCATION_MARK + text[len(text) - (limit - head) :]
