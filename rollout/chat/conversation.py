"""One episode in the agent service: its limits, its requests to the engine, and its record.

All methods run on the service's one event loop, so nothing here needs a lock. An episode may have
several requests at once. Each is therefore admitted before its first `await`, and recorded only
after its last.
"""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from config.schema import ROLLOUT, MultiTurnConfig
from rollout.batch import Finish
from rollout.chat.contexts import Asked, ContextWriter, Prepared, is_unfinished
from rollout.chat.draft import Draft, ResponseBudget
from rollout.chat.encoding import ChatEncoder, TooLongError
from rollout.chat.history import Turn, extended_turn
from rollout.chat.interface import LimitReachedError, RefusedError, Reply
from rollout.chat.reading import Reading, ReplyReader
from rollout.chat.recorder import Recorder
from rollout.chat.reply_forms import ReplyForms
from rollout.chat.request import Chat, Message
from rollout.chat.thinking import is_left_open
from rollout.chat.tool_calls import Parser, selected_tools
from rollout.chat.trace import Trace
from rollout.chat.tree import TokenTree
from rollout.engines.base import Completion, Request, Sampling
from rollout.episodes import Episode, Transcript, request_seed
from rollout.replies import OPEN

MAX_REQUESTS_AT_ONCE, MAX_REQUESTS_PER_SECOND = 32, 200
MAX_REFUSALS = 100
"""An episode is ended once this many of its requests have been refused."""
NO_TOKEN_LEFT = "The episode has used up its tokens (data.max_response_length)."
# A note may quote a request, so a model with a shell could otherwise fill the log.
MAX_NOTES = 16
Listener = Callable[[Draft], None]
"""It is told of each choice when its sampling begins, and whenever it has grown."""
Submit = Callable[[Request, Callable[[Completion], None]], Awaitable[Completion]]
"""The way to the engine. The function gets each new part of a request that `streams`."""


@dataclass(frozen=True)
class AgentContext:
    """The template, limits and tools that all conversations of a run have in common."""

    encoder: ChatEncoder
    parser: Parser
    limits: MultiTurnConfig
    schemas: list[dict[str, Any]]
    """The run's own tools."""
    system_prompt: str | None = None
    keeps_thinking: bool = False
    max_contexts: float = math.inf

    @cached_property
    def forms(self) -> ReplyForms:
        return ReplyForms(self.encoder.tokenizer, self.parser, self.encoder.variables)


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
        self.context, self.trace = context, Trace()
        self.tree = TokenTree(episode.prompt, Transcript(top_count=sampling.top_log_probs))
        self.schemas = selected_tools(context.schemas, self.row["extra_info"])
        self.last_refusal: RefusedError | None = None
        """The refusal of the latest request, if it was refused."""
        self.floods: asyncio.Queue[RefusedError] = asyncio.Queue()
        """It gets the last refusal once the agent has had too many."""
        self._sampling = sampling
        # Each choice has a seed of its own, also where a request is repeated.
        self._seeds = (request_seed(stream, episode.id, number) for number in itertools.count())
        self._submit = submit
        self._writer = ContextWriter(
            episode,
            context.encoder,
            self._with_system_prompt(self.row["messages"]),
            self.schemas if self.row.get("uses_tools") else [],
            context.keeps_thinking,
            sampling.context_length,
            self.note,
        )
        self._budget = ResponseBudget(sampling.max_tokens)
        self._in_flight = self._used_turns = 0
        self._is_full = False
        self._arrivals: deque[float] = deque(maxlen=MAX_REQUESTS_PER_SECOND)
        self.recorder = Recorder(self.tree, self.trace, self._writer.row_messages)
        self.turns = self.recorder.turns

    @property
    def is_answering(self) -> bool:
        """Whether a request of the agent's is waiting for its reply."""
        return self._in_flight > 0

    @property
    def has_turns_left(self) -> bool:
        """Whether the limits on turns and on length allow the last context another reply."""
        return not (self._is_full or self._limit_reached())

    @property
    def ends_with_side_call(self) -> bool:
        """Whether the last reply is the only one in a conversation other than the first."""
        # A later turn without a base has restarted, which an agent does on purpose.
        if len(self.turns) < 2 or any(turn.base is None for turn in self.turns[1:]):
            return False
        first, *_, last = self.turns
        # The one message that they may share is a system prompt.
        is_unrelated = last.agreement(first.messages) <= 1 and len(last.replies) == 1
        return is_unrelated and last.messages[:-1] != first.messages[:-1]

    @contextmanager
    def handling_request(self) -> Iterator[None]:
        """Admit a request, unless there are too many, and count it if it is refused."""
        # The request counts itself first, so that `finally` is right for a refused one too.
        self._in_flight += 1
        try:
            has_enough = len(self._arrivals) == MAX_REQUESTS_PER_SECOND
            is_too_fast = has_enough and time.monotonic() < self._arrivals[0] + 1
            if is_too_fast or self._in_flight > MAX_REQUESTS_AT_ONCE:
                raise RefusedError(
                    f"An episode may have {MAX_REQUESTS_AT_ONCE} requests at once, "
                    f"and {MAX_REQUESTS_PER_SECOND} in a second.",
                    status=429,
                )
            self._arrivals.append(time.monotonic())
            self.last_refusal = None
            yield
        except RefusedError as error:
            self.last_refusal = error
            self.trace.refusals += 1
            if self.trace.refusals == MAX_REFUSALS:
                self.floods.put_nowait(error)
            raise
        finally:
            self._in_flight -= 1

    async def complete(self, chat: Chat) -> Reply:
        """Answer a request that holds all of its messages."""
        return (await self.choices(chat))[0]

    async def choices(self, chat: Chat, listener: Listener | None = None) -> list[Reply]:
        """Give the `n` replies to a request that holds all of its messages."""
        if cause := self._limit_reached():
            limit = self._sampling.context_length or 0
            raise LimitReachedError(cause, limit + 1, limit)
        # An episode is one row of a micro-batch, so without this bound it could make the update run
        # out of memory.
        most = self.context.max_contexts * (self._sampling.context_length or math.inf)
        if len(self.tree.transcript.token_ids) > most:
            raise self._overflow(
                0, f"The episode's branches hold too many tokens ({ROLLOUT}.agent.max_contexts)."
            )
        try:
            prepared = self._prepare(chat)
        except TooLongError as error:
            raise self._overflow(error.tokens) from None
        own_tools = [tool for tool in chat.tools if tool not in self.schemas]
        self.context.encoder.require_visible(prepared.messages, own_tools)
        return await self._answer(chat, prepared, listener)

    async def extend(self, turn: Turn | None, chat: Chat, restarts: bool) -> tuple[Reply, Turn]:
        """Answer messages that are added to a turn or to the row's prompt, if `has_turns_left`.

        If the request `restarts`, its context has these messages and nothing of the earlier ones.
        """
        writer, added = self._writer, chat.messages
        messages = (
            added if restarts else [*(turn.messages if turn else writer.row_messages), *added]
        )
        chat.continues = bool(added) and is_unfinished(messages)
        try:
            writer.require_plausible_size(added)
            if restarts:
                prepared = writer.anew(chat, messages)
            elif not turn:
                prepared = writer.first(chat, messages)
            elif added or turn.has_ended or turn.variables != writer.variables_of(chat):
                prepared = writer.after(chat, messages, turn)
            else:
                prepared = writer.rest_of(turn)
        except TooLongError as error:
            raise self._overflow(error.tokens) from None
        [reply] = await self._answer(chat, prepared, stands_alone=restarts)
        return reply, self.turns[-1]

    def count_tokens(self, chat: Chat) -> int:
        """Return the length of a request's context. Far over the limit, it is an estimate."""
        try:
            return len(self._prepare(chat).tokens.token_ids)
        except TooLongError as error:
            return error.tokens

    def add_reward(self, reward: Any, reply: int = -1) -> None:
        """Reward a reply, given its index in the order in which the replies ended."""
        if not isinstance(reward, int | float) or not math.isfinite(reward):
            raise RefusedError(f"A turn's reward must be a finite number, and is {reward!r:.60}.")
        if not self.turns:
            raise RefusedError("There is no reply to reward yet.")
        turn, rewards = self.turns[reply], self.tree.turn_rewards
        last = int(turn.context.row_indices[turn.length - 1])
        rewards[last] = self.trace.exchanges[reply]["reward"] = rewards.get(last, 0.0) + reward
        self.trace.turn_rewards.append(float(reward))
        self.trace.rewards_turns = True

    def note(self, text: str) -> None:
        """Tell the user about a request, once."""
        if len(self.trace.notes) < MAX_NOTES:
            self.trace.note(text)

    def _limit_reached(self) -> str | None:
        limits, trace = self.context.limits, self.trace
        has_no_input_left = (
            trace.replies
            and limits.max_user_turns is not None
            and trace.inputs >= limits.max_user_turns
        )
        if has_no_input_left or self._used_turns >= (limits.max_assistant_turns or math.inf):
            return (
                f"The episode has used up its turns ({ROLLOUT}.multi_turn.max_assistant_turns and "
                "max_user_turns)."
            )
        return NO_TOKEN_LEFT if self._budget.left < 1 else None

    def _overflow(self, tokens: int, other_cause: str = NO_TOKEN_LEFT) -> LimitReachedError:
        self._is_full, self.tree.transcript.finish = True, Finish.LENGTH
        limit = self._sampling.context_length or 0
        if tokens < limit:
            return LimitReachedError(other_cause, limit + 1, limit)
        return LimitReachedError(
            f"The request has {tokens} tokens or more, and leaves none of {limit} for a reply. "
            f"Raise data.max_prompt_length, and {ROLLOUT}.max_model_len if you have set it.",
            tokens + 1,
            limit,
        )

    def _with_system_prompt(self, messages: list[Message]) -> list[Message]:
        if self.context.system_prompt and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.context.system_prompt}, *messages]
        return messages

    def _prepare(self, chat: Chat) -> Prepared:
        """Find the turn that a whole request extends, and encode the request."""
        writer, messages = self._writer, self._with_system_prompt(chat.messages)
        writer.require_plausible_size(messages)
        self._drop_unknown_effort(chat)
        parent = extended_turn(self.turns, messages)
        repeated = parent if parent and len(parent.messages) == len(messages) else None
        is_complete = repeated and repeated.has_ended
        may_continue = (
            is_unfinished(messages) and not is_complete and not writer.is_the_prompt(chat, messages)
        )
        if chat.continues is None:
            chat.continues = may_continue
        elif may_continue and not chat.continues:
            self.note(
                "A request ends with a message of the assistant's, so a new turn follows it, as in "
                "OpenAI's APIs. To continue it, send continue_final_message=true to "
                "/v1/chat/completions."
            )
        if chat.continues and repeated:  # The reply begins again, from the turn before it.
            parent = extended_turn(self.turns, messages[:-1])
        return writer.after(chat, messages, parent) if parent else writer.first(chat, messages)

    def _drop_unknown_effort(self, chat: Chat) -> None:
        """Harnesses name an effort unasked, and some templates raise on a level that they lack."""
        effort = chat.variables.get("reasoning_effort")
        if effort is not None and not self.context.encoder.takes({"reasoning_effort": effort}):
            del chat.variables["reasoning_effort"]
            self.note(
                f"The chat template refuses the reasoning effort {effort!r:.30}, so its default "
                "holds."
            )

    async def _answer(
        self,
        chat: Chat,
        prepared: Prepared,
        listener: Listener | None = None,
        stands_alone: bool = False,
    ) -> list[Reply]:
        asked = self._writer.asked(chat, prepared, stands_alone)
        # Choices pay as they grow, or else the first to end could take the whole budget.
        drafts = self._admit(asked, streams=bool(listener) or chat.n > 1)
        tasks = [
            asyncio.create_task(self._sample(draft, listener or (lambda _: None)))
            for draft in drafts
        ]
        try:
            readings = await asyncio.gather(*tasks)
        except BaseException:
            # `gather` lets the other choices run on when one of them fails.
            for task in tasks:
                task.cancel()
            self._abandon(asked, drafts)
            raise
        # No `await` lies between this and the return, so a caller finds its turn at `turns[-1]`.
        for draft, reading in zip(drafts, readings, strict=True):
            self._record(asked, draft, reading)
        return [reading.reply for reading in readings]

    def _admit(self, asked: Asked, streams: bool) -> list[Draft]:
        """Charge a request's turn and its added tokens, and return a draft for each choice."""
        chat, sampling, context = asked.chat, self._sampling, self.context
        token_ids, images = asked.prepared.tokens
        left = self._budget.left - len(asked.prepared.added_ids)
        # Each choice needs at least one token.
        if left < chat.n or len(token_ids) >= (sampling.context_length or math.inf):
            raise self._overflow(len(token_ids))
        options: dict[str, Any] = {
            "image_inputs": images,
            "used_tokens": sampling.max_tokens - min(left, chat.max_tokens or left),
            "stop": tuple(chat.stop),
            "streams": streams,
            "constraint": context.forms.constraint(chat, asked.opening),
            "top_log_probs": max(chat.top_log_probs or 0, sampling.top_log_probs),
        }
        self._note_options(chat)
        self._budget.left, self._used_turns = left, self._used_turns + 1
        is_open = asked.opening.rstrip().endswith(OPEN) or is_left_open(asked.beginning)
        drafts = []
        for index, seed in enumerate(itertools.islice(self._seeds, chat.n)):
            request = Request(0, tuple(token_ids), sampling, seed, seed_stream=str(seed), **options)
            reader = ReplyReader(context.encoder.tokenizer, context.parser, chat, request, is_open)
            drafts.append(Draft(index, reader, self._budget))
        return drafts

    async def _sample(self, draft: Draft, listener: Listener) -> Reading:
        def on_tokens(part: Completion) -> None:
            draft.add(part)
            listener(draft)

        listener(draft)
        completion = await self._submit(draft.reader.request, on_tokens)
        if completion.error:
            raise RefusedError(
                f"The reply cannot be held to the request's form: {completion.error}"
            )
        return draft.read(completion)

    def _abandon(self, asked: Asked, drafts: list[Draft]) -> None:
        """Record what a client read before it left, since it may act on that. Refund the rest."""
        for draft in drafts:
            draft.settle(draft.shown)
            if draft.shown:
                self._record(asked, draft, draft.reader.read(draft.part(0, draft.shown)))
        if not any(draft.shown for draft in drafts):
            self._budget.left += len(asked.prepared.added_ids)
            self._used_turns -= 1

    def _note_options(self, chat: Chat) -> None:
        run = {name: getattr(self._sampling, name) for name in ("temperature", "top_p", "top_k")}
        for name, value in chat.sampling.items():
            if value != run.get(name, 0):
                self.note(
                    f"The agent sets {name}, which has no effect. The update must know how each "
                    f"token was sampled, so only the run's own {ROLLOUT}.temperature, top_p and "
                    "top_k apply."
                )

    def _record(self, asked: Asked, draft: Draft, reading: Reading) -> None:
        finish = self._finish_of(asked.chat, reading)
        self._is_full = finish == "length"
        self.recorder.add(asked, draft, reading, finish)

    def _finish_of(self, chat: Chat, reading: Reading) -> str:
        reply = reading.reply
        if reading.has_ended:
            return "stop"
        if not reply.was_cut:
            return "stop_sequence" if reply.stop else "disconnect"
        length = reply.prompt_tokens + reply.completion_tokens
        has_room = self._budget.left > 0 and length < (self._sampling.context_length or math.inf)
        return "max_tokens" if reply.completion_tokens == chat.max_tokens and has_room else "length"
