"""The conversation as an agent loop sees it: a current context to add to, and the run's tools."""

import asyncio
import itertools
import uuid
from collections.abc import Callable
from typing import Any, Literal

from config.schema import ROLLOUT, MultiTurnConfig
from config.secrets import KnownSecrets, redacted
from rollout.chat.conversation import Conversation
from rollout.chat.history import Turn
from rollout.chat.interface import (
    MAX_REQUEST_BYTES,
    LimitReachedError,
    RefusedError,
    Reply,
    ToolOutput,
    with_images,
)
from rollout.chat.request import Chat, Message, read_messages, text_of
from rollout.chat.tool_calls import ToolCall
from rollout.chat.tool_values import OUTAGE, Outcome
from rollout.chat.trace import Trace
from rollout.environments.tools.client import ToolClient

TRUNCATION_MARK = "...(truncated)..."
WARNINGS = {
    "dropped": (
        "A tool call was not run, since its reply had more than "
        f"{ROLLOUT}.multi_turn.max_parallel_calls."
    ),
    "truncated": f"A tool's output was cut to {ROLLOUT}.multi_turn.max_tool_response_length.",
    "overflowed": (
        "An episode has ended because a tool's output did not fit. Raise data.max_response_length, "
        f"or lower {ROLLOUT}.multi_turn.max_tool_response_length."
    ),
}


class LoopConversation:
    """The agent service's side of the methods that docs/api.md lists for `conversation`."""

    def __init__(
        self,
        conversation: Conversation,
        tools: ToolClient,
        restart_clock: Callable[[], None] = lambda: None,
    ) -> None:
        self.restart_clock = restart_clock
        self.conversation, self._tools, self._id = conversation, tools, uuid.uuid4().hex
        self._turn: Turn | None = None
        self._is_generating = False
        self._restart_messages: list[Message] | None = None
        self._added_messages: list[Message] = []
        self._added_bytes = 0

    def has_turns_left(self) -> bool:
        return self.conversation.has_turns_left

    def add(self, role: str, content: Any) -> None:
        """Add a message for the next reply to answer.

        Any role that the chat template knows is allowed.
        """
        [message] = read_messages([{"role": "user", "content": content}])
        self._added_bytes += len(str(message))
        if self._added_bytes > MAX_REQUEST_BYTES:
            raise RefusedError(f"The added messages have more than {MAX_REQUEST_BYTES:,} bytes.")
        self._added_messages.append(message | {"role": role})

    def restart(self, messages: list[dict[str, Any]]) -> None:
        """Replace the context: the next reply sees these messages, and nothing earlier."""
        read = read_messages([message | {"role": "user"} for message in messages])
        self._restart_messages = [
            message | own | {"role": message["role"]}
            for message, own in zip(messages, read, strict=True)
        ]
        self._added_messages, self._added_bytes = [], 0

    def add_reward(self, reward: Any) -> None:
        self.conversation.add_reward(reward)

    async def generate(self, messages: Any = None, tools: Any = None, **options: Any) -> Reply:
        """Sample the next reply of the current context, or apart from it one to `messages`."""
        conversation = self.conversation
        self._refuse_after_outage()
        with conversation.handling_request():
            given = [{"role": "user"}] if messages is None else messages
            chat = Chat.of(messages=given, tools=tools, **options)
            _hide_secrets(chat.messages)
            if tools is None and conversation.row.get("uses_tools"):
                chat.tools = conversation.schemas
            answer = self._next_reply if messages is None else conversation.complete
            return await answer(chat)

    async def _next_reply(self, chat: Chat) -> Reply:
        """Answer the current context. Only the options of `chat` are read."""
        if self._is_generating:
            raise RefusedError(
                "A context gets one reply at a time. For several at once, pass `messages`."
            )
        if not self.has_turns_left():
            raise LimitReachedError("The episode has no turn or token left.")
        self._is_generating = True
        chat.messages = [*(self._restart_messages or ()), *self._added_messages]
        try:
            reply, self._turn = await self.conversation.extend(
                self._turn, chat, restarts=self._restart_messages is not None
            )
        finally:
            self._is_generating = False
        self._restart_messages, self._added_messages, self._added_bytes = None, [], 0
        return reply

    async def call_tool(self, call: ToolCall) -> ToolOutput:
        """Run a tool call and return its output, truncated to the limit.

        A failure becomes a message for the model, unless it is an outage, which ends the episode.
        """
        trace, limits = self.conversation.trace, self.conversation.context.limits
        self._refuse_after_outage()
        names = [schema["function"]["name"] for schema in self.conversation.schemas]
        if problem := call.problem(names):
            outcome = Outcome(problem[0], fault=problem[1])
        else:
            outcome = await self._tools.call(call.name, call.arguments, self._agent_data())
        if outcome.note:
            trace.note(outcome.note)
        if outcome.fault == OUTAGE:
            trace.note_outage(f"The tool {call.name} is out of service. {redacted(outcome.text)}")
        self._refuse_after_outage()
        if not outcome.fault:
            trace.extra_fields = outcome.fields or {}
        self.count_call(outcome.fault, outcome.reward)
        if outcome.fault:  # An error may quote a URL with a key that is not known.
            text = f"Error: {redacted(outcome.text)}"
        else:
            text = KnownSecrets().hide(outcome.text)
        text = text.encode(errors="replace").decode()
        _count(trace, "truncated", len(text) > limits.max_tool_response_length)
        return ToolOutput(_truncated(text, limits), list(outcome.images))

    def count_call(self, fault: str | None, reward: float = 0.0) -> None:
        self.conversation.trace.tool_rewards.append(reward)
        if fault:
            self.conversation.trace.faults[fault] += 1

    def mark(self, flag: Literal["rewards_turns", "left_unfinished"]) -> None:
        setattr(self.conversation.trace, flag, True)

    def keep_environment(self, attributes: dict[str, Any]) -> None:
        self.conversation.trace.extra_fields["environment"] = attributes

    def wait_in_line(self, note: str) -> None:
        """Say why the agent waits for its turn. That time does not count towards its timeout."""
        self.conversation.trace.note(note)
        self.restart_clock()

    def close(self) -> None:
        self._tools.forget(self._id)

    def _refuse_after_outage(self) -> None:
        if self.conversation.trace.is_outage:
            raise RefusedError(f"The episode has ended. {self.conversation.trace.failure}")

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


async def use_tools(loop: LoopConversation, calls_per_turn: int | None) -> None:
    """Generate and answer tool calls, until a reply has none or the turns run out.

    `calls_per_turn` is 0 for a row without tools, and None for no limit.
    """
    reply = await loop.generate()
    while reply.tool_calls and calls_per_turn != 0 and loop.has_turns_left():
        for output in await _outputs(loop, reply.tool_calls, calls_per_turn):
            loop.add("tool", with_images(output, output.images))
        try:
            reply = await loop.generate()
        except LimitReachedError:
            _count(loop.conversation.trace, "overflowed", 1)
            raise


async def _outputs(
    loop: LoopConversation, calls: list[ToolCall], most: int | None
) -> list[ToolOutput]:
    """Return an answer for each call."""
    if most is None:  # A call may need what the one before it has done.
        return [await loop.call_tool(call) for call in calls]
    dropped = len(calls[most:])
    _count(loop.conversation.trace, "dropped", dropped)
    refusal = ToolOutput(f"Error: This call was not run. A reply may have at most {most}.")
    return [*await asyncio.gather(*map(loop.call_tool, calls[:most])), *[refusal] * dropped]


def _count(trace: Trace, event: str, times: int) -> None:
    trace.counts[f"tool_calls/{event}"] += times
    if times:
        trace.note(f"{WARNINGS[event]} The metric tool_calls/{event} counts this.")


def _truncated(text: str, limits: MultiTurnConfig) -> str:
    limit, side = limits.max_tool_response_length, limits.tool_response_truncate_side
    head = {"keep_start": limit, "right": limit, "middle": limit // 2}.get(side, 0)
    tail = text[len(text) - (limit - head) :]
    return text if len(text) <= limit else text[:head] + TRUNCATION_MARK + tail


def _hide_secrets(messages: list[Message]) -> None:
    """Hide known secrets in what follows the model's first reply, such as observations."""
    later = itertools.dropwhile(lambda message: message["role"] != "assistant", messages)
    secrets = KnownSecrets()
    for message in later:
        if message["role"] != "assistant" and secrets.found_in(text_of(message)):
            content = message["content"]
            if isinstance(content, str):
                message["content"] = secrets.hide(content)
            else:
                message["content"] = [
                    part | {"text": secrets.hide(part["text"])} if "text" in part else part
                    for part in content
                ]
