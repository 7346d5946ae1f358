"""Agent loops run on a thread of their own, so that the engine goes on while some of them wait."""

import asyncio
import copy
import inspect
import itertools
import queue
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError
from config.schema import ROLLOUT, AgentConfig
from config.system.user_code import callable_in, import_file, own_folder_first
from rollout.agents.conversation import AgentContext, Conversation, LimitReachedError
from rollout.batch import Batch, objects
from rollout.engines.base import Completion, Request, Sampling
from rollout.episodes import Episode, batch_of

AgentLoop = Callable[[dict[str, Any], Conversation], Awaitable[Any]]
IDLE_WAIT_S, CLOSE_WAIT_S = 0.5, 5.0


def load_agent_loop(config: AgentConfig) -> AgentLoop | None:
    if not config.path:
        return None
    file, key = Path(config.path).expanduser(), f"{ROLLOUT}.agent"
    with own_folder_first(file):
        function = callable_in(import_file(file, f"{key}.path"), config.name, f"{key}.name")
    with suppress(TypeError):
        if inspect.iscoroutinefunction(function) and inspect.signature(function).bind(None, None):
            return function
    raise UserError(f"{key}.path: {file} must have the form `async def {config.name}(row, conversation)`.")


async def use_tools(conversation: Conversation, calls_per_turn: int) -> None:
    while (calls := (await conversation.generate()).tool_calls) and conversation.has_turns_left:
        for output in await asyncio.gather(*map(conversation.call_tool, calls[:calls_per_turn])):
            conversation.add("tool", output)


class Agents:
    """Lives as long as its worker. `plain` makes what a loop returns fit to send to the driver."""

    def __init__(self, context: AgentContext, config: AgentConfig, plain: Callable[[Any], Any]) -> None:
        self.context, self.timeout_s = context, config.timeout_s
        self.events = asyncio.new_event_loop()
        self._own_loop, self._plain = load_agent_loop(config), plain
        threading.Thread(target=self.events.run_forever, name="agents", daemon=True).start()

    def close(self) -> None:
        """End the tools' processes and the thread."""

        async def finish() -> None:
            self.context.tools.close()
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        with suppress(TimeoutError):  # A user's loop may be blocking the thread.
            asyncio.run_coroutine_threadsafe(finish(), self.events).result(CLOSE_WAIT_S)
        self.events.call_soon_threadsafe(self.events.stop)

    async def play(self, row: dict[str, Any], conversation: Conversation) -> Any:
        if self._own_loop:
            return self._plain(await self._own_loop(copy.deepcopy(row), conversation))
        if row["uses_tools"]:
            return await use_tools(conversation, self.context.limits.max_parallel_calls)
        await conversation.generate()
        return None

    @contextmanager
    def request_source(self, sampling: Sampling, stream: str) -> Iterator["AgentRequests"]:
        request_source = AgentRequests(self, sampling, stream)
        try:
            yield request_source
        finally:
            for playing in request_source.playing:
                playing.cancel()


class AgentRequests:
    def __init__(self, agents: Agents, sampling: Sampling, stream: str) -> None:
        self.playing: list[Future[None]] = []
        self._agents, self._sampling, self._stream = agents, sampling, stream
        self._episodes: list[Episode] = []
        self._ended: list[Episode] = []
        self._conversations: dict[int, Conversation] = {}
        self._news: queue.SimpleQueue[Request | Episode] = queue.SimpleQueue()
        """From the agents' thread: requests, and episodes that have ended."""
        self._awaited: dict[int, asyncio.Future[Completion]] = {}
        self._numbers = itertools.count()

    def start(self, episodes: Sequence[Episode]) -> None:
        self._episodes += episodes
        self.playing += [asyncio.run_coroutine_threadsafe(self._play(one), self._agents.events) for one in episodes]

    def requests(self, may_wait: bool) -> list[Request]:
        news: list[Request | Episode] = []
        with suppress(queue.Empty):
            while True:
                news.append(self._news.get(may_wait and not news, IDLE_WAIT_S))
        self._ended += [one for one in news if isinstance(one, Episode)]
        return [one for one in news if isinstance(one, Request)]

    def take_ended(self) -> list[Episode]:
        ended, self._ended = self._ended, []
        return ended

    def deliver(self, completion: Completion) -> None:
        def wake(future: asyncio.Future[Completion]) -> None:
            if not future.cancelled():
                future.set_result(completion)

        self._agents.events.call_soon_threadsafe(wake, self._awaited.pop(completion.id))

    def batch(self, version: int) -> Batch:
        conversations = [self._conversations[episode.id] for episode in self._episodes]
        batch = batch_of(self._episodes, [one.transcript for one in conversations], version)
        restarts = np.zeros(len(batch.mask), dtype=bool)
        for own, conversation in zip(batch.split(restarts), conversations, strict=True):
            own[conversation.restarts] = True
        return batch.with_columns(restarts=restarts, traces=objects([one.trace for one in conversations]))

    async def _play(self, episode: Episode) -> None:
        agents, deadline = self._agents, asyncio.timeout(self._agents.timeout_s)

        async def submit(request: Request) -> Completion:
            number = next(self._numbers)
            self._awaited[number] = future = agents.events.create_future()
            self._news.put(replace(request, id=number))
            deadline.reschedule(None)
            try:
                return await future
            finally:
                deadline.reschedule(agents.events.time() + agents.timeout_s)

        conversation = Conversation(episode, agents.context, self._sampling, self._stream, submit)
        self._conversations[episode.id] = conversation
        try:
            async with deadline:
                conversation.trace.reward = await agents.play(episode.row or {}, conversation)
        except LimitReachedError:
            pass
        except (Exception, SystemExit):
            late = f"The agent loop went on for {agents.timeout_s:g} s without generating ({ROLLOUT}.agent.timeout_s)."
            conversation.trace.failure = late if deadline.expired() else traceback.format_exc().rstrip()
        finally:
            self._news.put(episode)
