"""Run agent loops on a thread of their own, so that the engine keeps generating while some of them wait."""

import asyncio
import copy
import inspect
import itertools
import queue
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError
from config.schema import ROLLOUT, AgentConfig
from config.system.user_code import callable_in, import_file, user_imports_first
from rollout.agents.conversation import AgentContext, Conversation, LimitReachedError
from rollout.batch import Batch, objects
from rollout.engines.base import Completion, Request, Sampling
from rollout.episodes import Episode, batch_of

AgentLoop = Callable[[dict[str, Any], Conversation], Awaitable[Any]]
IDLE_WAIT_S, CLOSE_WAIT_S = 0.5, 5.0


def load_agent_loop(config: AgentConfig) -> AgentLoop | None:
    """Import the user's agent loop and check its signature. Return None if the config names none."""
    if not config.path:
        return None
    file, key = Path(config.path).expanduser(), f"{ROLLOUT}.agent"
    with user_imports_first(file):
        function = callable_in(import_file(file, f"{key}.path"), config.name, f"{key}.name")
    with suppress(TypeError):
        if inspect.iscoroutinefunction(function) and inspect.signature(function).bind(None, None):
            return function
    raise UserError(f"{key}.path: {file} must have the form `async def {config.name}(row, conversation)`.")


async def use_tools(conversation: Conversation, calls_per_turn: int) -> None:
    """Run the built-in agent loop: generate, and answer tool calls, until a reply has none or the turns run out."""
    reply = await conversation.generate()
    while reply.tool_calls and conversation.has_turns_left:
        for output in await asyncio.gather(*map(conversation.call_tool, reply.tool_calls[:calls_per_turn])):
            conversation.add("tool", output)
        reply = await conversation.generate()


class Agents:
    """The thread on which a worker's agent loops run, for as long as that worker lives.

    `to_plain` converts what a loop returns into values that the driver can unpickle.
    """

    def __init__(self, context: AgentContext, config: AgentConfig, to_plain: Callable[[Any], Any]) -> None:
        self.context, self.timeout_s = context, config.timeout_s
        self.event_loop = asyncio.new_event_loop()
        self._user_loop, self._to_plain = load_agent_loop(config), to_plain
        threading.Thread(target=self.event_loop.run_forever, name="agents", daemon=True).start()

    def close(self) -> None:
        """Stop the tools' processes and the thread."""

        async def finish() -> None:
            self.context.tools.close()
            other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in other_tasks:
                task.cancel()
            await asyncio.gather(*other_tasks, return_exceptions=True)

        with suppress(TimeoutError):  # A user's loop may be blocking the thread.
            asyncio.run_coroutine_threadsafe(finish(), self.event_loop).result(CLOSE_WAIT_S)
        self.event_loop.call_soon_threadsafe(self.event_loop.stop)

    async def run(self, row: dict[str, Any], conversation: Conversation) -> Any:
        """Run one episode with the user's loop, the tool loop or a single turn. Return the user's reward, if any."""
        if self._user_loop:
            return self._to_plain(await self._user_loop(copy.deepcopy(row), conversation))
        if row["uses_tools"]:
            return await use_tools(conversation, self.context.limits.max_parallel_calls)
        await conversation.generate()
        return None

    def request_source(self, sampling: Sampling, stream: str) -> "closing[AgentRequests]":
        """Return the request source of one rollout, as a context that cancels unfinished episodes when it ends."""
        return closing(AgentRequests(self, sampling, stream))


class AgentRequests:
    """A `RequestSource` that runs an agent loop for each episode, and makes one request for each turn."""

    def __init__(self, agents: Agents, sampling: Sampling, stream: str) -> None:
        self._futures: list[Future[None]] = []
        self._agents, self._sampling, self._stream = agents, sampling, stream
        self._episodes: list[Episode] = []
        self._ended: list[Episode] = []
        self._conversations: dict[int, Conversation] = {}
        self._inbox: queue.SimpleQueue[Request | Episode] = queue.SimpleQueue()
        """The agents' thread puts new requests here, and episodes that have ended."""
        self._pending: dict[int, asyncio.Future[Completion]] = {}
        self._request_ids = itertools.count()

    def start(self, episodes: Sequence[Episode]) -> None:
        self._episodes += episodes
        for episode in episodes:
            self._futures.append(asyncio.run_coroutine_threadsafe(self._run(episode), self._agents.event_loop))

    def requests(self, may_wait: bool) -> list[Request]:
        messages: list[Request | Episode] = []
        with suppress(queue.Empty):
            while True:
                messages.append(self._inbox.get(block=may_wait and not messages, timeout=IDLE_WAIT_S))
        self._ended += [message for message in messages if isinstance(message, Episode)]
        return [message for message in messages if isinstance(message, Request)]

    def take_ended(self) -> list[Episode]:
        ended, self._ended = self._ended, []
        return ended

    def deliver(self, completion: Completion) -> None:
        def resolve(future: asyncio.Future[Completion]) -> None:
            if not future.cancelled():
                future.set_result(completion)

        self._agents.event_loop.call_soon_threadsafe(resolve, self._pending.pop(completion.id))

    def batch(self, version: int) -> Batch:
        conversations = [self._conversations[episode.id] for episode in self._episodes]
        batch = batch_of(self._episodes, [conversation.transcript for conversation in conversations], version)
        restarts = np.zeros(len(batch.mask), dtype=bool)
        for row_restarts, conversation in zip(batch.split(restarts), conversations, strict=True):
            row_restarts[conversation.restarts] = True
        traces = objects([conversation.trace for conversation in conversations])
        return batch.with_columns(restarts=restarts, traces=traces)

    def close(self) -> None:
        """Cancel the episodes that have not ended."""
        for future in self._futures:
            future.cancel()

    async def _run(self, episode: Episode) -> None:
        agents, deadline = self._agents, asyncio.timeout(self._agents.timeout_s)

        async def submit(request: Request) -> Completion:
            request_id = next(self._request_ids)
            self._pending[request_id] = future = agents.event_loop.create_future()
            self._inbox.put(replace(request, id=request_id))
            deadline.reschedule(None)  # Time in the engine does not count against the agent loop.
            try:
                return await future
            finally:
                deadline.reschedule(agents.event_loop.time() + agents.timeout_s)

        conversation = Conversation(episode, agents.context, self._sampling, self._stream, submit)
        self._conversations[episode.id] = conversation
        try:
            async with deadline:
                conversation.trace.reward = await agents.run(episode.row or {}, conversation)
        except LimitReachedError:
            pass
        except (Exception, SystemExit):
            timeout = f"The agent loop ran for {agents.timeout_s:g} s without generating ({ROLLOUT}.agent.timeout_s)."
            conversation.trace.failure = timeout if deadline.expired() else traceback.format_exc().rstrip()
        finally:
            self._inbox.put(episode)
            conversation.close()
