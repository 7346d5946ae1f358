"""The object through which an agent loop generates. It keeps token ids, so nothing is ever tokenized twice."""

import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from config.schema import MultiTurnConfig
from config.secrets import redacted
from rollout.agents.chat_template import continuation
from rollout.agents.tool_calls import Parser, ToolCall, selected_tools, with_schema_types
from rollout.batch import Finish
from rollout.engines.base import Completion, Request, Sampling
from rollout.episodes import Episode, Transcript, request_seed
from rollout.tokenizer import Messages, Tokenizer

FAULTS = ("malformed", "unknown", "exception", "timeout")
"""The ways in which a tool call can fail."""
TRUNCATION_MARK = "...(truncated)..."


class Tools(Protocol):
    """The tools that a conversation can call."""

    async def call(
        self, name: str, arguments: dict[str, Any], episode: dict[str, Any]
    ) -> tuple[str, float, str | None, dict[str, Any]]:
        """Return the tool's output, a reward, one of `FAULTS` or None, and the episode's fields. It never raises."""

    def forget(self, episode_id: str) -> None:
        """Free the state that an episode's tools have kept."""

    def close(self) -> None:
        """Stop the processes that run the tools."""


@dataclass(frozen=True)
class AgentContext:
    """The tokenizer, limits and tools that all conversations of a run have in common."""

    tokenizer: Tokenizer
    limits: MultiTurnConfig
    template_variables: dict[str, Any]
    tools: Tools
    parser: Parser


@dataclass
class Trace:
    """A record of what an episode did, apart from its tokens."""

    replies: int = 0
    """The number of assistant turns."""
    inputs: int = 0
    """The number of tool or user turns."""
    tool_rewards: list[float] = field(default_factory=list)
    """The reward of each tool call."""
    faults: Counter[str] = field(default_factory=Counter)
    """The number of failed tool calls, by their entry in `FAULTS`."""
    reward: Any = None
    """What the agent loop returned."""
    messages: Messages = field(default_factory=list)
    """The messages after the prompt, or those of the last context if the episode was restarted."""
    sampled: list[int] = field(default_factory=list)
    """The indices of the `messages` that the model wrote."""
    is_restarted: bool = False
    extra_fields: dict[str, Any] = field(default_factory=dict)
    """What the tools have stored in `agent_data.extra_fields`."""
    failure: str | None = None
    """Why the agent loop failed, if it did."""
    waited_s: float = 0
    """The time that the episode spent outside the engine: in its tools, and in the loop's own code."""

    @property
    def turns(self) -> int:
        """The number of turns as verl counts them, which includes the prompt."""
        return 1 + self.replies + self.inputs


@dataclass(frozen=True)
class Reply:
    """One assistant turn. `was_cut` is true if it ran into the length limit."""

    text: str
    tool_calls: list[ToolCall]
    was_cut: bool


class LimitReachedError(Exception):
    """The episode has used up its turns or tokens. If an agent loop does not catch this, the episode just ends."""


class Conversation:
    """One multi-turn episode, as its agent loop sees it. docs/api.md lists the methods that a loop may use."""

    def __init__(
        self,
        episode: Episode,
        context: AgentContext,
        sampling: Sampling,
        stream: str,
        submit: Callable[[Request], Awaitable[Completion]],
    ) -> None:
        self.transcript, self.trace = Transcript(), Trace()
        self.restarts: list[int] = []
        """The indices in the transcript at which a new context begins."""
        self._episode, self._agent_context = episode, context
        self._sampling, self._stream, self._submit = sampling, stream, submit
        self._context_ids: list[int] = episode.prompt.token_ids.tolist()
        self._image_inputs = episode.prompt.image_inputs
        self._id, self._row = uuid.uuid4().hex, episode.row or {}
        self._template_variables = dict(context.template_variables)
        if schemas := context.template_variables.get("tools"):
            self._template_variables["tools"] = selected_tools(schemas, self._row["extra_info"])
        self._used_tokens = 0
        self._called: list[str] = []
        """The names of the tools that the last reply called."""
        self._is_generating = False
        self._restart_messages: Messages | None = None
        self._added_messages: Messages = []
        """These and the restart messages reach the transcript only together with the reply that follows them."""

    @property
    def has_turns_left(self) -> bool:
        """Whether the limits on turns and on the response's length allow another reply."""
        limits, trace = self._agent_context.limits, self.trace
        if self.transcript.finish == Finish.LENGTH or self._used_tokens >= self._sampling.max_tokens:
            return False
        if trace.replies and limits.max_user_turns is not None and trace.inputs >= limits.max_user_turns:
            return False
        return not limits.max_assistant_turns or trace.replies < limits.max_assistant_turns

    def add(self, role: str, content: str) -> None:
        """Add a message for the next reply to answer."""
        self._added_messages.append({"role": role, "content": str(content)})

    def restart(self, messages: Messages) -> None:
        """Replace the context: the next reply sees these messages, and nothing earlier."""
        self._restart_messages, self._added_messages = [dict(message) for message in messages], []

    async def generate(self) -> Reply:
        """Sample the next reply, or raise `LimitReachedError` if the episode has no turn or token left."""
        if self._is_generating:
            raise RuntimeError("A conversation writes one reply at a time.")
        if not self.has_turns_left:
            raise LimitReachedError
        is_restart = self._restart_messages is not None
        new_ids = self._encode_pending_messages()
        seed = request_seed(self._stream, self._episode.id, self.trace.replies)
        if is_restart:  # A new context counts as a prompt, so it uses none of the response's tokens.
            request = Request(0, tuple(new_ids), self._sampling, seed, used_tokens=self._used_tokens)
        else:
            used_tokens = self._used_tokens + len(new_ids)
            request = Request(0, (*self._context_ids, *new_ids), self._sampling, seed, self._image_inputs, used_tokens)
        if request.max_tokens < 1:
            self.transcript.finish = Finish.LENGTH
            raise LimitReachedError
        self._is_generating = True
        try:
            completion = await self._submit(replace(request, seed_stream=str(seed)))
        finally:
            self._is_generating = False
        if is_restart:
            self.restarts.append(len(self.transcript.token_ids))
            self.trace.messages, self.trace.sampled = list(self._restart_messages or ()), []
            self.trace.is_restarted = True
        self.transcript.add_turn(new_ids, completion)
        if new_ids and self.trace.replies:
            self.trace.inputs += 1
        self.trace.replies += 1
        self._context_ids, self._image_inputs = [*request.prompt_ids, *completion.token_ids], request.image_inputs
        self._used_tokens = request.used_tokens + len(completion.token_ids)
        reply = self._reply(completion)
        self._called = [call.name for call in reply.tool_calls]
        self.trace.messages += [*self._added_messages, _as_message(reply)]
        self.trace.sampled.append(len(self.trace.messages) - 1)
        self._restart_messages, self._added_messages = None, []
        return reply

    async def call_tool(self, call: ToolCall) -> str:
        """Run a tool call and return its output, truncated to the limit. A failure becomes a message for the model."""
        names = [schema["function"]["name"] for schema in self._template_variables.get("tools", ())]
        fault: str | None
        if call.error:
            text, reward, fault = call.error, 0.0, "malformed"
        elif call.name not in names:
            text = f"There is no tool named {call.name:.50}. There are: {', '.join(names) or 'none'}."
            reward, fault = 0.0, "unknown"
        else:
            tools = self._agent_context.tools
            text, reward, fault, fields = await tools.call(call.name, call.arguments, self._agent_data())
            self.trace.extra_fields = self.trace.extra_fields if fault else fields
        self.trace.tool_rewards.append(reward)
        if fault:
            self.trace.faults[fault] += 1
            text = f"Error: {redacted(text)}"  # An error may quote a URL with its key.
        return _truncated(text, self._agent_context.limits)

    def close(self) -> None:
        """End the episode. An agent loop does not call this."""
        self._agent_context.tools.forget(self._id)

    def _agent_data(self) -> dict[str, Any]:
        """Return what verl tells a tool about its episode."""
        trace = self.trace
        return {
            "request_id": self._id,
            "messages": [*([] if trace.is_restarted else self._row["messages"]), *trace.messages],
            "tools_kwargs": self._row["extra_info"].get("tools_kwargs") or {},
            "extra_fields": trace.extra_fields,
            "assistant_turns": trace.replies,
            "user_turns": trace.inputs,
            "tool_rewards": trace.tool_rewards,
            "image_data": None,
            "video_data": None,
        }

    def _reply(self, completion: Completion) -> Reply:
        tokenizer, was_cut = self._agent_context.tokenizer, completion.finish == Finish.LENGTH
        raw_text = tokenizer.backend.decode(completion.token_ids if was_cut else completion.token_ids[:-1])
        calls = with_schema_types(self._agent_context.parser(raw_text), self._template_variables.get("tools", []))
        return Reply(tokenizer.decode([completion.token_ids])[0], calls, was_cut)

    def _encode_pending_messages(self) -> list[int]:
        """Return the token ids of the messages that were added since the last reply."""
        tokenizer, variables = self._agent_context.tokenizer, self._template_variables
        messages = [
            message
            | {"content": tokenizer.escape_special_tokens(message["content"], with_markup=message["role"] == "tool")}
            for message in (*(self._restart_messages or ()), *self._added_messages)
        ]
        if self._restart_messages is not None:
            return tokenizer.encode_rendered([tokenizer.render(messages, **variables)])[0]
        if not messages:
            return []
        if not self.trace.replies:
            raise RuntimeError("The prompt already asks for a reply. To change it, use restart.")
        ids = continuation(tokenizer, messages, variables, self._called)
        return ids[1:] if _has_ended_turn(tokenizer, self._context_ids[-1], ids[0]) else ids


def _has_ended_turn(tokenizer: Tokenizer, sampled: int, written: int) -> bool:
    """Return whether a reply's last token does the job of the one that the template writes there.

    A family may have several, such as Llama's <|eom_id|> and <|eot_id|>. GLM's open the next turn instead.
    """
    endings = {*tokenizer.stop_ids} if tokenizer.turn_end_ids else set()
    return sampled == written or (sampled in endings and (written in endings or sampled in tokenizer.turn_end_ids))


def _as_message(reply: Reply) -> dict[str, Any]:
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in reply.tool_calls
        if not call.error
    ]
    return {"role": "assistant", "content": reply.text} | ({"tool_calls": calls} if calls else {})


def _truncated(text: str, limits: MultiTurnConfig) -> str:
    text, limit = text.encode(errors="replace").decode(), limits.max_tool_response_length
    side = limits.tool_response_truncate_side
    head = limit if side in ("keep_start", "left") else 0 if side in ("keep_end", "right") else limit // 2
    return text if len(text) <= limit else text[:head] + TRUNCATION_MARK + text[len(text) - (limit - head) :]
