"""The handle with which an agent loop generates. Tokens go in and come out; nothing is tokenized a second time."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from config.schema import MultiTurnConfig
from rollout.agents.tool_calls import TOOL_PARSERS, ToolCall
from rollout.batch import Finish
from rollout.engines.base import Completion, Request, Sampling
from rollout.episodes import Episode, Transcript, request_seed
from rollout.tokenizer import Messages, Tokenizer

FAULTS = ("malformed", "unknown", "exception", "timeout")
CUT = "...(truncated)..."


class Tools(Protocol):
    async def call(
        self, name: str, arguments: dict[str, Any], options: dict[str, Any]
    ) -> tuple[str, float, str | None]:
        """The output, a reward, and which of `FAULTS` befell the call. It does not raise."""

    def close(self) -> None:
        """End whatever runs the tools."""


@dataclass(frozen=True)
class AgentContext:
    """What all conversations of a run have in common."""

    tokenizer: Tokenizer
    limits: MultiTurnConfig
    template_variables: dict[str, Any]
    tools: Tools


@dataclass
class Trace:
    """What an episode did, beside its tokens."""

    replies: int = 0
    inputs: int = 0
    """Turns of tools or users."""
    tool_rewards: list[float] = field(default_factory=list)
    """One for each call."""
    faults: Counter[str] = field(default_factory=Counter)
    reward: Any = None
    """What its agent loop returned."""
    failure: str | None = None

    @property
    def turns(self) -> int:
        """As verl counts them, with the prompt."""
        return 1 + self.replies + self.inputs


@dataclass(frozen=True)
class Reply:
    text: str
    tool_calls: list[ToolCall]
    was_cut: bool


class LimitReachedError(Exception):
    """The episode has used up its turns or tokens. If an agent loop lets this pass, the episode just ends."""


class Conversation:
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
        self._episode, self._agent_context, self._sampling, self._stream, self._submit = (
            episode,
            context,
            sampling,
            stream,
            submit,
        )
        self._context: list[int] = episode.prompt.token_ids.tolist()
        self._image_inputs = episode.prompt.image_inputs
        self._spent = 0
        self._is_generating = False
        self._new_context: Messages | None = None
        self._added: Messages = []
        """Both reach the transcript only with the reply that follows them."""

    @property
    def has_turns_left(self) -> bool:
        limits, trace = self._agent_context.limits, self.trace
        is_full = self.transcript.finish == Finish.LENGTH or self._spent >= self._sampling.max_tokens
        inputs_left = limits.max_user_turns is None or trace.inputs < limits.max_user_turns or not trace.replies
        return not is_full and inputs_left and trace.replies < (limits.max_assistant_turns or trace.replies + 1)

    def add(self, role: str, content: str) -> None:
        """A message for the next reply to answer."""
        self._added.append({"role": role, "content": str(content)})

    def restart(self, messages: Messages) -> None:
        """The next reply sees these messages, and nothing earlier."""
        self._new_context, self._added = [dict(message) for message in messages], []

    async def generate(self) -> Reply:
        if self._is_generating:
            raise RuntimeError("A conversation writes one reply at a time.")
        if not self.has_turns_left:
            raise LimitReachedError
        restarts, given = self._new_context is not None, self._given_tokens()
        seed = request_seed(self._stream, self._episode.id, self.trace.replies)
        context, image_inputs = ([], ()) if restarts else (self._context, self._image_inputs)
        spent = self._spent + len(given) * (not restarts)
        if (request := Request(0, (*context, *given), self._sampling, seed, image_inputs, spent)).max_tokens < 1:
            self.transcript.finish = Finish.LENGTH
            raise LimitReachedError
        self._is_generating = True
        try:
            completion = await self._submit(request)
        finally:
            self._is_generating = False
        self.restarts += [len(self.transcript.token_ids)] * restarts
        self.transcript.add_given(given)
        self.transcript.add_sampled(completion)
        self.trace.inputs += bool(given and self.trace.replies)
        self.trace.replies += 1
        self._context, self._image_inputs = [*request.prompt_ids, *completion.token_ids], image_inputs
        self._spent, self._new_context, self._added = spent + len(completion.token_ids), None, []
        return self._reply(completion)

    async def call_tool(self, call: ToolCall) -> str:
        """The output, within its limit. Whatever goes wrong becomes words for the model."""
        if call.error:
            text, reward, fault = call.error, 0.0, "malformed"
        else:
            options = ((self._episode.row or {})["extra_info"].get("tools_kwargs") or {}).get(call.name) or {}
            text, reward, fault = await self._agent_context.tools.call(call.name, call.arguments, options)  # type: ignore[assignment]
        self.trace.tool_rewards.append(reward)
        self.trace.faults.update(filter(None, [fault]))
        return _shortened(f"Error: {text}" if fault else text, self._agent_context.limits)

    def _reply(self, completion: Completion) -> Reply:
        tokenizer, was_cut = self._agent_context.tokenizer, completion.finish == Finish.LENGTH
        marked_up = tokenizer.backend.decode(completion.token_ids if was_cut else completion.token_ids[:-1])
        calls = TOOL_PARSERS[self._agent_context.limits.format](marked_up)
        return Reply(tokenizer.decode([completion.token_ids])[0], calls, was_cut)

    def _given_tokens(self) -> list[int]:
        tokenizer, variables = self._agent_context.tokenizer, self._agent_context.template_variables
        messages = [
            message | {"content": tokenizer.as_text(message["content"], with_markup=message["role"] == "tool")}
            for message in (*(self._new_context or ()), *self._added)
        ]
        if self._new_context is not None:
            return tokenizer.encode_rendered([tokenizer.render(messages, **variables)])[0]
        if messages and not self.trace.replies:
            raise RuntimeError("The prompt already asks for a reply. To change it, use restart.")
        if not messages:
            return []
        ids = continuation(tokenizer, messages, variables)
        return ids[1:] if ids[0] == self._context[-1] else ids


def continuation(tokenizer: Tokenizer, messages: Messages, variables: dict[str, Any]) -> list[int]:
    """What the template writes behind the text of a reply: its end, these messages, and the opening of the next."""
    mark = "THE-REPLY-ENDS-HERE"
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
    return tokenizer.encode_rendered([tokenizer.render([*exchange, *messages], **variables).partition(mark)[2]])[0]


def _shortened(text: str, limits: MultiTurnConfig) -> str:
    text, limit = text.encode(errors="replace").decode(), limits.max_tool_response_length
    head = {"left": limit, "right": 0, "middle": limit // 2}[limits.tool_response_truncate_side]
    return text if len(text) <= limit else text[:head] + CUT + text[len(text) - (limit - head) :]
