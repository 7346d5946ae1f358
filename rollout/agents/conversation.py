"""One episode in the agent service. A request that extends an earlier one keeps its token ids."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from config.schema import ROLLOUT, MultiTurnConfig
from rollout.agents.chat import Chat, Message, is_same, text_of
from rollout.agents.encoding import ChatEncoder, Encoded, with_row_images
from rollout.agents.history import Turn, cause_of_branch, extended_turn
from rollout.agents.interface import LimitReachedError, RefusedError, Reply, TooManyRequestsError
from rollout.agents.reading import Reading, read_reply
from rollout.agents.tool_calls import Parser, selected_tools
from rollout.agents.trace import Trace
from rollout.agents.tree import TokenTree
from rollout.batch import Finish
from rollout.engines.base import Completion, Request, Sampling
from rollout.episodes import Episode, request_seed

MAX_REQUESTS_AT_ONCE, MAX_REQUESTS_PER_SECOND = 32, 200
MAX_REFUSALS = 100
"""An episode is ended once this many of its requests have been refused."""
NO_TURN_LEFT = f"The episode has used up its turns ({ROLLOUT}.multi_turn.max_assistant_turns and max_user_turns)."
TOO_MANY_BRANCHES = f"The episode's branches hold too many tokens ({ROLLOUT}.agent.max_contexts)."
NO_TOKEN_LEFT = "The episode has used up its tokens (data.max_response_length)."


@dataclass(frozen=True)
class AgentContext:
    """The template, limits and tools that all conversations of a run have in common."""

    encoder: ChatEncoder
    parser: Parser
    limits: MultiTurnConfig
    variables: dict[str, Any]
    """The variables of the chat template."""
    schemas: list[dict[str, Any]]
    """The run's own tools."""
    system_prompt: str | None = None
    keeps_thinking: bool = True
    max_contexts: float = math.inf


class Submit(Protocol):
    """The way to the engine. `on_tokens` gets each new part of a request that `streams`."""

    def __call__(
        self, request: Request, on_tokens: Callable[[Completion], None] | None = None
    ) -> Awaitable[Completion]: ...


class _Prepared(NamedTuple):
    """A request in tokens."""

    tokens: Encoded
    messages: list[Message]
    replies: dict[int, str]
    counted: int = 0
    """How many of the tokens are new and count as part of the response. Those of a new context count as a prompt."""


class Conversation:
    """The requests of one episode, whichever way they arrive."""

    def __init__(
        self,
        episode: Episode,
        context: AgentContext,
        sampling: Sampling,
        stream: str,
        submit: Submit,
    ) -> None:
        self.row: dict[str, Any] = episode.row or {}
        self.context, self.tree, self.trace = context, TokenTree(episode.prompt), Trace()
        self.schemas = selected_tools(context.schemas, self.row["extra_info"])
        self.turns: list[Turn] = []
        self.last_refusal: RefusedError | None = None
        """The refusal of the latest request, if it was refused."""
        self._floods: asyncio.Queue[RefusedError] = asyncio.Queue()
        self._episode, self._sampling, self._stream, self._submit = episode, sampling, stream, submit
        self._used_tokens = self._requests = self._in_flight = self._being_sampled = 0
        self._is_full = self._has_restarted = False
        self._arrivals: deque[float] = deque(maxlen=MAX_REQUESTS_PER_SECOND)

    @property
    def has_turns_left(self) -> bool:
        """Whether the limits on turns and on length allow the last context another reply."""
        return not (self._is_full or self._limit_reached())

    @property
    def ends_with_side_call(self) -> bool:
        """Whether the last reply is the only one in a conversation other than the first."""
        if len(self.turns) < 2 or self._has_restarted or self.turns[-1].agreement(self.turns[0].messages) > 1:
            return False
        return len(self.turns[-1].replies) == 1 and self.turns[-1].messages[:-1] != self.turns[0].messages[:-1]

    @contextmanager
    def handling_request(self) -> Iterator[None]:
        """Admit a request, unless there are too many, and count it if it is refused."""
        self._in_flight += 1
        try:
            is_too_fast = len(self._arrivals) == MAX_REQUESTS_PER_SECOND and time.monotonic() < self._arrivals[0] + 1
            if is_too_fast or self._in_flight > MAX_REQUESTS_AT_ONCE:
                raise TooManyRequestsError(
                    f"An episode may have {MAX_REQUESTS_AT_ONCE} requests at once, "
                    f"and {MAX_REQUESTS_PER_SECOND} in a second."
                )
            self._arrivals.append(time.monotonic())
            self.last_refusal = None
            yield
        except RefusedError as error:
            self.last_refusal = error
            self.trace.refusals += 1
            if self.trace.refusals == MAX_REFUSALS:
                self._floods.put_nowait(error)
            raise
        finally:
            self._in_flight -= 1

    async def wait_for_flood(self) -> RefusedError:
        """Wait until the agent has had too many refusals, and return the last."""
        return await self._floods.get()

    async def complete(self, chat: Chat) -> Reply:
        """Answer a request that holds all of its messages."""
        self._require_room(chat)
        # An episode is one row of a micro-batch, so without this bound it could make the update run out of memory.
        if len(self.tree.transcript.token_ids) > self.context.max_contexts * (
            self._sampling.context_length or math.inf
        ):
            raise self._overflow(0, TOO_MANY_BRANCHES)
        messages = self._with_system_prompt(chat.messages)
        self.context.encoder.require_visible(messages, [tool for tool in chat.tools if tool not in self.schemas])
        parent = None if chat.continues else extended_turn(self.turns, messages)
        reply, _ = await self._answer(chat, self._prepare(chat, messages, parent), stands_alone=False)
        return reply

    async def extend(self, turn: Turn | None, added: list[Message], chat: Chat) -> tuple[Reply, Turn]:
        """Answer the messages that are added to a turn, or to the row's prompt."""
        self._require_room(chat)
        if turn and not added and turn.variables == self._variables(chat):
            return await self._answer(chat, _Prepared(turn.tokens(), turn.messages, turn.replies), stands_alone=False)
        earlier = turn.messages if turn else self._with_system_prompt(self.row["messages"])
        return await self._answer(chat, self._prepare(chat, [*earlier, *added], turn), stands_alone=False)

    async def restart(self, messages: list[Message], chat: Chat) -> tuple[Reply, Turn]:
        """Answer exactly these messages, in a context that has nothing of the earlier ones."""
        self._require_room(chat)
        self._has_restarted = True
        return await self._answer(chat, _Prepared(self._encode(chat, messages), messages, {}), stands_alone=True)

    def count_tokens(self, chat: Chat) -> int:
        """Return the length of the context in which `complete` would answer."""
        messages = self._with_system_prompt(chat.messages)
        return len(self._prepare(chat, messages, extended_turn(self.turns, messages)).tokens.token_ids)

    def add_reward(self, reward: Any) -> None:
        """Reward the latest reply."""
        if not isinstance(reward, int | float) or not math.isfinite(reward):
            raise RefusedError(f"A turn's reward must be a finite number, and is {reward!r:.60}.")
        if not self.turns:
            raise RefusedError("There is no reply to reward yet.")
        last = len(self.tree.transcript.token_ids) - 1
        self.tree.turn_rewards[last] = self.tree.turn_rewards.get(last, 0) + reward
        self.trace.turn_rewards.append(float(reward))
        self.trace.rewards_turns = True

    def _limit_reached(self) -> str | None:
        limits, trace = self.context.limits, self.trace
        has_no_input_left = (
            trace.replies and limits.max_user_turns is not None and trace.inputs >= limits.max_user_turns
        )
        if has_no_input_left or trace.replies + self._being_sampled >= (limits.max_assistant_turns or math.inf):
            return NO_TURN_LEFT
        return NO_TOKEN_LEFT if self._used_tokens >= self._sampling.max_tokens else None

    def _require_room(self, chat: Chat) -> None:
        """Raise if the episode is at a limit, or if the text is so long that tokenizing it would be a waste."""
        limit = self._sampling.context_length or 0
        if cause := self._limit_reached():
            raise LimitReachedError(cause, limit + 1, limit)
        characters = sum(len(text_of(message)) for message in chat.messages)
        if 0 < limit < (fewest := characters // self.context.encoder.tokenizer.longest_token):
            raise self._overflow(fewest)

    def _overflow(self, tokens: int, other_cause: str = NO_TOKEN_LEFT) -> LimitReachedError:
        self._is_full, self.tree.transcript.finish = True, Finish.LENGTH
        limit = self._sampling.context_length or 0
        if tokens < limit:
            return LimitReachedError(other_cause, limit + 1, limit)
        keys = f"{ROLLOUT}.max_model_len, or data.max_prompt_length plus data.max_response_length"
        cause = f"The request has {tokens} tokens or more, and leaves none of {limit} for a reply ({keys})."
        return LimitReachedError(cause, tokens + 1, limit)

    def _with_system_prompt(self, messages: list[Message]) -> list[Message]:
        if self.context.system_prompt and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.context.system_prompt}, *messages]
        return messages

    def _variables(self, chat: Chat) -> dict[str, Any]:
        return self.context.variables | chat.variables | ({"tools": chat.tools} if chat.tools else {})

    def _encode(self, chat: Chat, messages: list[Message]) -> Encoded:
        with_images = with_row_images(messages, self._episode.images)
        return self.context.encoder.whole(with_images, self._variables(chat), chat.continues)

    def _prepare(self, chat: Chat, messages: list[Message], parent: Turn | None) -> _Prepared:
        """Keep the tokens of the row's prompt or of the parent turn, if the request allows it."""
        if not parent:
            if not self._is_the_prompt(chat, messages):
                return _Prepared(self._encode(chat, messages), messages, {})
            prompt = self._episode.prompt
            return _Prepared(Encoded(prompt.token_ids.tolist(), prompt.image_inputs), messages, {})
        added, variables = messages[len(parent.messages) :], self._variables(chat)
        messages, roles = [*parent.messages, *added], {message["role"] for message in added}
        has_thinking = any("reasoning_content" in message for message in parent.messages)
        drops_thinking = has_thinking and "user" in roles and not self.context.keeps_thinking
        if variables != parent.variables or drops_thinking:
            return _Prepared(self._encode(chat, messages), messages, parent.replies)
        earlier = parent.tokens()
        new = self.context.encoder.after_reply(parent.messages[-1], earlier.token_ids[-1], added, variables)
        if new is None:
            return _Prepared(self._encode(chat, messages), messages, parent.replies)
        return _Prepared(earlier.followed_by(new), messages, parent.replies, len(new.token_ids))

    def _is_the_prompt(self, chat: Chat, messages: list[Message]) -> bool:
        own = self._with_system_prompt(self.row["messages"])
        has_its_tools = chat.tools == (self.schemas if self.row.get("uses_tools") else [])
        return has_its_tools and not chat.variables and len(own) == len(messages) and all(map(is_same, own, messages))

    async def _answer(self, chat: Chat, prepared: _Prepared, stands_alone: bool) -> tuple[Reply, Turn]:
        sampling, (token_ids, images) = self._sampling, prepared.tokens
        allowed = min(
            sampling.max_tokens - self._used_tokens - prepared.counted, chat.max_tokens or sampling.max_tokens
        )
        seed = request_seed(self._stream, self._episode.id, self._requests)
        unavailable = sampling.max_tokens - allowed
        request = Request(0, tuple(token_ids), sampling, seed, images, unavailable, str(seed), tuple(chat.stop))
        if request.max_tokens < 1:
            raise self._overflow(len(token_ids))
        self._requests += 1
        self._note_sampling(chat)
        self._being_sampled += 1
        try:
            reading = await self._sample(chat, request)
        finally:
            self._being_sampled -= 1
        reply = reading.reply
        self._used_tokens += prepared.counted + reply.completion_tokens
        self._is_full = reply.was_cut and reply.completion_tokens != chat.max_tokens
        return reply, self._record(chat, prepared, reading, stands_alone)

    async def _sample(self, chat: Chat, request: Request) -> Reading:
        completion = await self._submit(request)
        return read_reply(self.context.encoder.tokenizer, self.context.parser, chat, request, completion)

    def _note_sampling(self, chat: Chat) -> None:
        run = {"temperature": self._sampling.temperature, "top_p": self._sampling.top_p, "top_k": self._sampling.top_k}
        for name, value in chat.sampling.items():
            if value != run.get(name, 0):
                self.trace.note(
                    f"The agent sets {name}, which has no effect. The update must know how each token was sampled, so "
                    f"only the run's own {ROLLOUT}.temperature, top_p and top_k apply."
                )

    def _record(self, chat: Chat, prepared: _Prepared, reading: Reading, stands_alone: bool) -> Turn:
        trace, reply, variables, known = self.trace, reading.reply, self._variables(chat), len(self.tree.contexts)
        context, shared = self.tree.add(prepared.tokens, reading.completion, stands_alone)
        if 0 < known < len(self.tree.contexts):
            cause = "it restarts" if stands_alone else cause_of_branch(self.turns, prepared.messages, variables)
            branch = {"request": trace.replies + 1, "cause": cause, "tokens": reply.prompt_tokens, "shared": shared}
            trace.branches.append(branch)
        trace.inputs += bool(trace.replies and shared < reply.prompt_tokens)
        trace.replies += 1
        asked, message, text = prepared.messages, reply.message, reply.text
        if chat.continues:
            *asked, beginning = asked
            message, text = message | {"content": text_of(beginning) + message["content"]}, text_of(beginning) + text
        replies, length = prepared.replies | {len(asked): text}, reply.prompt_tokens + reading.kept
        turn = Turn([*asked, message], variables, replies, context, length, reading.ending, bool(reply.stop))
        self.turns.append(turn)
        own = self._with_system_prompt(self.row["messages"])
        trace.is_restarted = not (len(own) <= min(replies) and turn.agreement(own) == len(own))
        skipped = 0 if trace.is_restarted else len(own)
        trace.messages = list(itertools.islice(turn.as_written(), skipped, None))
        trace.messages[-1]["content"] += reply.stop or ""  # It may be the closing tag that a scorer looks for.
        trace.sampled, trace.opening = [index - skipped for index in replies], reading.opening
        return turn
