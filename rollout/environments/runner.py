"""Run episodes on an event loop, in the agent service.

Each turn becomes a request for the engine.
"""

import asyncio
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from config.schema import ROLLOUT, RewardConfig
from rollout.batch import Array, Batch, Finish, objects
from rollout.chat.conversation import MAX_REFUSALS, AgentContext, Conversation
from rollout.chat.interface import AgentFailedError, LimitReachedError
from rollout.chat.trace import with_texts
from rollout.engines.base import Completion, Request, Sampling
from rollout.environments.loop import LoopConversation, use_tools
from rollout.environments.messages import Abandoned, Ended, Event
from rollout.environments.outages import AgentOutageError, OutageRetries
from rollout.environments.tools.client import ToolClient
from rollout.episodes import Episode, batch_of

CLOSE_WAIT_S = 10.0


class CustomAgent(Protocol):
    """What plays the episodes in place of the tool loop."""

    is_command: bool

    async def start(self) -> None: ...

    async def run(self, loop: LoopConversation) -> Any:
        """Run one episode, and return the agent's reward, if any."""

    async def close(self) -> None: ...


class Agents:
    """The thread on which a worker's episodes are served, with their tools and the user's agent."""

    conversation_class = Conversation

    def __init__(
        self,
        context: AgentContext,
        tools: ToolClient,
        user_agent: CustomAgent | None,
        timeout_s: float,
        most_at_once: int,
        retries: RewardConfig,
    ) -> None:
        self.retries = retries
        self.context, self.timeout_s, self.most_at_once = context, timeout_s, most_at_once
        self._tools, self._user_agent = tools, user_agent
        self.runs_command = bool(user_agent and user_agent.is_command)
        self.event_loop = asyncio.new_event_loop()
        threading.Thread(target=self.event_loop.run_forever, name="agents", daemon=True).start()
        if user_agent:
            self.submit(user_agent.start()).result()

    def submit(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.event_loop)

    def close(self) -> None:
        """Stop the episodes, the processes of agents and tools, and the thread."""

        async def finish() -> None:
            self._tools.close()
            other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in other_tasks:
                task.cancel()
            await asyncio.gather(*other_tasks, return_exceptions=True)
            if self._user_agent:
                await self._user_agent.close()

        with suppress(TimeoutError):
            self.submit(finish()).result(CLOSE_WAIT_S)
        self.event_loop.call_soon_threadsafe(self.event_loop.stop)

    async def run(self, conversation: Conversation, restart_clock: Callable[[], None]) -> None:
        """Run one episode with the user's agent or the tool loop, and note how it has ended."""
        loop, trace = LoopConversation(conversation, self._tools, restart_clock), conversation.trace
        try:
            if self._user_agent:
                trace.reward = await self._user_agent.run(loop)
            else:
                most_calls = self.context.limits.max_parallel_calls
                await use_tools(loop, most_calls if conversation.row["uses_tools"] else 0)
        except AgentOutageError as error:
            trace.note_outage(str(error))
        except Exception as error:
            is_described = isinstance(error, AgentFailedError)
            failure = str(error) if is_described else traceback.format_exc().rstrip()
            # A command may report the refusal in any way, but a function's traceback shows whether
            # that was the cause.
            last_error = failure.rpartition("Traceback (")[2]
            is_its_cause = self.runs_command or str(conversation.last_refusal) in last_error
            if not (_has_ended_at_limit(conversation) and is_its_cause):
                trace.note_failure(failure)
        finally:
            loop.close()
        if trace.reward is None and conversation.ends_with_side_call:
            trace.note(
                "The reward function sees the context of the agent's last reply, which began a new "
                "conversation. If that was a side call, such as a check or a title, let the agent "
                "give the score itself."
            )


def _has_ended_at_limit(conversation: Conversation) -> bool:
    """Return whether the agent's last request found the episode full.

    Few agents expect that, and it is no fault.
    """
    return isinstance(conversation.last_refusal, LimitReachedError)


class _Clock:
    """The time that an episode spends outside the engine.

    Time in the engine, or paused, is not the agent's.
    """

    def __init__(self) -> None:
        self._requests, self._earlier_s, self._since = 0, 0.0, time.monotonic()

    @property
    def current_s(self) -> float:
        return 0 if self._requests else time.monotonic() - self._since

    @property
    def total_s(self) -> float:
        return self._earlier_s + self.current_s

    def restart(self) -> None:
        self._earlier_s, self._since = self.total_s, time.monotonic()

    @contextmanager
    def in_engine(self) -> Iterator[None]:
        self._earlier_s, self._requests = self.total_s, self._requests + 1
        try:
            yield
        finally:
            self._requests, self._since = self._requests - 1, time.monotonic()


class AgentRollout:
    """The episodes of one rollout, each with its agent.

    All methods run on the agents' event loop.
    """

    def __init__(
        self,
        agents: Agents,
        report: Callable[[Event | Exception], None],
        sampling: Sampling,
        stream: str,
        first_request_id: int,
    ) -> None:
        self._agents, self._sampling, self._stream, self._report = agents, sampling, stream, report
        self._running: dict[int, asyncio.Task[None]] = {}
        self._pending: dict[int, asyncio.Future[Completion]] = {}
        self._listeners: dict[int, Callable[[Completion], None]] = {}
        self._request_ids = itertools.count(first_request_id)
        # Each rollout has its own, since paused training episodes would otherwise keep validation
        # from starting.
        self._slots = asyncio.Semaphore(agents.most_at_once)
        self._retries = OutageRetries(agents.retries)

    def start(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._running[episode.id] = asyncio.create_task(self._run_and_report(episode))

    def cancel(self, episode_ids: Collection[int]) -> None:
        # The worker may not know yet that one has ended.
        for episode_id in self._running.keys() & episode_ids:
            self._running.pop(episode_id).cancel()

    def deliver(self, completions: Sequence[Completion]) -> None:
        for completion in completions:
            if not (future := self._pending.get(completion.id)) or future.done():
                continue
            if completion.finish != Finish.PAUSED:
                future.set_result(completion)
            else:
                self._listeners[completion.id](completion)

    async def _run_and_report(self, episode: Episode) -> None:
        try:
            conversation = await self._retries.run(partial(self._run, episode))
            row = conversation_row(episode.id, conversation)
            tokenizer = self._agents.context.encoder.tokenizer
            if conversation.turns and (written := conversation.recorder.written_response()):
                [conversation.trace.written_text] = tokenizer.decode([written])
            self._report(Ended(episode.id, with_texts(row, tokenizer)))
        except Exception as error:
            # This is Tandem's own, and the worker would otherwise wait for the episode.
            self._report(error)
        self._running.pop(episode.id, None)

    async def _run(self, episode: Episode) -> Conversation:
        async def submit(request: Request, on_tokens: Callable[[Completion], None]) -> Completion:
            request_id = next(self._request_ids)
            self._pending[request_id] = future = asyncio.get_running_loop().create_future()
            self._listeners[request_id] = on_tokens
            self._report(replace(request, id=request_id))
            try:
                with clock.in_engine():
                    return await future
            except asyncio.CancelledError:
                self._report(Abandoned(request_id))
                raise
            finally:
                del self._pending[request_id], self._listeners[request_id]

        agents = self._agents
        conversation = agents.conversation_class(
            episode, agents.context, self._sampling, self._stream, submit
        )
        trace = conversation.trace
        async with self._slots:
            clock = _Clock()
            failure = await self._supervise(conversation, clock)
        trace.ended_at_limit = bool(conversation.turns) and _has_ended_at_limit(conversation)
        trace.failure, trace.waited_s = trace.failure or failure, clock.total_s
        if trace.failure and not trace.replies:  # The policy has had no say yet.
            trace.note_outage(trace.failure)
        return conversation

    async def _supervise(self, conversation: Conversation, clock: _Clock) -> str | None:
        """Run the agent until it ends, hangs or has had too many refusals.

        Return the cause if that is a failure.
        """
        timeout_s = self._agents.timeout_s
        agent = asyncio.create_task(self._agents.run(conversation, clock.restart))
        flood = asyncio.create_task(conversation.floods.get())
        try:
            while not (agent.done() or flood.done()) and clock.current_s < timeout_s:
                left_s = timeout_s - clock.current_s
                await asyncio.wait([agent, flood], timeout=left_s, return_when=FIRST_COMPLETED)
            has_ended, has_flooded = agent.done(), flood.done()
        finally:
            agent.cancel()
            flood.cancel()
        await asyncio.wait([agent])
        refusal = conversation.last_refusal
        if has_flooded and not has_ended and not _has_ended_at_limit(conversation):
            return (
                f"The agent was stopped, since {MAX_REFUSALS} of its requests were refused. "
                f"{flood.result()}"
            )
        if not (has_ended or has_flooded):
            return (
                f"The agent ran for {timeout_s:g} s without generating ({ROLLOUT}.agent.timeout_s)."
            )
        # A function may choose to skip its row.
        if conversation.turns or not self._agents.runs_command:
            return None
        if refusal:
            return f"The agent's request was refused. {refusal}"
        return (
            "The agent ended without a request to the model. If its client caches responses, as "
            "dspy does by default, turn that off. Otherwise make it use OPENAI_BASE_URL or "
            "ANTHROPIC_BASE_URL."
        )


def conversation_row(episode_id: int, conversation: Conversation) -> Batch:
    """Return a conversation as a batch of one row, without its prompt."""
    tree = conversation.tree
    row = batch_of({episode_id: tree.transcript})

    def per_token(values: dict[int, Any], dtype: type) -> Array:
        column: Array = np.zeros(len(row.mask), dtype)
        column[list(values)] = list(values.values())
        return column

    return row.with_columns(
        restarts=per_token(dict.fromkeys(tree.restarts, True), bool),
        forks=per_token(tree.forks, np.int32),
        turn_rewards=per_token(tree.turn_rewards, np.float32),
        images=objects([tuple(tree.images)]),
        traces=objects([conversation.trace]),
    )
