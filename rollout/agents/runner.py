"""Run agent loops on a thread of their own, so that the engine keeps generating while some of them wait."""

import asyncio
import copy
import inspect
import itertools
import queue
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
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
from rollout.engines.resumable import Orders
from rollout.episodes import Episode, batch_of

AgentLoop = Callable[[dict[str, Any], Conversation], Awaitable[Any]]
CLOSE_WAIT_S = 5.0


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


class AgentRequests:
    """A `RequestSource` that runs an agent loop for each episode, and makes one request for each turn."""

    def __init__(self, agents: Agents, sampling: Sampling, stream: str) -> None:
        self._agents, self._sampling, self._stream = agents, sampling, stream
        self._running: dict[int, Future[None]] = {}
        self._conversations: dict[int, Conversation] = {}
        """The conversations that have ended, until their rows are taken."""
        self._ended: list[int] = []
        self._inbox: queue.SimpleQueue[Request | int | tuple[int, Conversation]] = queue.SimpleQueue()
        """The agents' thread puts here new requests, the ids of abandoned ones, and episodes that have ended."""
        self._pending: dict[int, asyncio.Future[Completion]] = {}
        self._request_ids = itertools.count()

    def start(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._running[episode.id] = asyncio.run_coroutine_threadsafe(self._run(episode), self._agents.event_loop)

    def cancel(self, episode_ids: Collection[int]) -> None:
        for episode_id in episode_ids:
            self._running.pop(episode_id).cancel()

    def orders(self, wait_s: float) -> Orders:
        orders = Orders([], [])
        with suppress(queue.Empty):
            while True:
                match self._inbox.get(timeout=wait_s):
                    case Request() as request:
                        orders.added.append((request, None))
                    case int(request_id):
                        orders.cancelled.append(request_id)
                    case (episode_id, conversation) if self._running.pop(episode_id, None):
                        self._conversations[episode_id] = conversation
                        self._ended.append(episode_id)
                wait_s = 0
        return orders

    def deliver(self, completion: Completion) -> None:
        def resolve() -> None:
            if (future := self._pending.get(completion.id)) and not future.done():
                future.set_result(completion)

        self._agents.event_loop.call_soon_threadsafe(resolve)

    def take_ended(self) -> list[int]:
        ended, self._ended = self._ended, []
        return ended

    def take_rows(self, episode_ids: Sequence[int]) -> Batch:
        conversations = {episode_id: self._conversations.pop(episode_id) for episode_id in episode_ids}
        batch = batch_of({episode_id: conversation.transcript for episode_id, conversation in conversations.items()})
        restarts = np.zeros(len(batch.mask), dtype=bool)
        for row_restarts, conversation in zip(batch.split(restarts), conversations.values(), strict=True):
            row_restarts[conversation.restarts] = True
        traces = objects([conversation.trace for conversation in conversations.values()])
        return batch.with_columns(restarts=restarts, traces=traces)

    def paused_rows(self, so_far: Mapping[int, Completion]) -> Batch:
        """Return no rows, since the state of an agent loop and of its tools cannot be stored."""
        return batch_of({})

    async def _run(self, episode: Episode) -> None:
        agents, deadline = self._agents, asyncio.timeout(self._agents.timeout_s)
        started_at, times_in_engine = time.monotonic(), list[float]()

        async def submit(request: Request) -> Completion:
            request_id = next(self._request_ids)
            self._pending[request_id] = future = agents.event_loop.create_future()
            self._inbox.put(replace(request, id=request_id))
            submitted_at = time.monotonic()
            deadline.reschedule(None)  # Time in the engine, or paused, does not count against the agent loop.
            try:
                return await future
            except asyncio.CancelledError:
                self._inbox.put(request_id)
                raise
            finally:
                del self._pending[request_id]
                times_in_engine.append(time.monotonic() - submitted_at)
                deadline.reschedule(agents.event_loop.time() + agents.timeout_s)

        conversation = Conversation(episode, agents.context, self._sampling, self._stream, submit)
        try:
            async with deadline:
                conversation.trace.reward = await agents.run(episode.row or {}, conversation)
        except LimitReachedError:
            pass
        except (Exception, SystemExit):
            timeout = f"The agent loop ran for {agents.timeout_s:g} s without generating ({ROLLOUT}.agent.timeout_s)."
            conversation.trace.failure = timeout if deadline.expired() else traceback.format_exc().rstrip()
        finally:
            conversation.trace.waited_s = time.monotonic() - started_at - sum(times_in_engine)
            self._inbox.put((episode.id, conversation))
            conversation.close()
