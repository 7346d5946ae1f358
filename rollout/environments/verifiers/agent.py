"""The agent of a run whose rows are verifiers' tasks, in the agent service."""

import asyncio
import itertools
import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from config.schema import AgentConfig
from rollout.chat.interface import MAX_REQUEST_BYTES, AgentFailedError
from rollout.endpoint.server import Endpoint
from rollout.environments.loop import LoopConversation
from rollout.environments.outages import AgentOutageError
from rollout.environments.verifiers.handle import TASK_FIELD, explained, start_host
from rollout.environments.workspaces.cleaner import Cleaner

HEARTBEAT_S = 0.5
INTERRUPT_WAIT_S, CLOSE_WAIT_S = 10.0, 5.0


class VerifiersAgent:
    """An environment with its endpoint. Its async methods run on the agents' event loop."""

    is_command = False

    def __init__(self, config: AgentConfig, startup_timeout_s: float) -> None:
        self._config, self._startup_timeout_s = config, startup_timeout_s
        self._endpoint = Endpoint(config.host)
        self._cleaner = Cleaner()

    async def start(self) -> None:
        await self._endpoint.start()
        self._start_host()  # It imports the library while the engine starts.

    def _start_host(self) -> None:
        url = f"{self._endpoint.url}/v1"
        self._host = _Host(self._config, url, self._cleaner.folder, self._startup_timeout_s)

    async def run(self, loop: LoopConversation) -> Any:
        """Play one episode, and return its score and fields, if the environment gives any."""
        if self._host.has_ended:
            self._start_host()
        task = loop.conversation.row["extra_info"][TASK_FIELD]
        with self._endpoint.opened(loop.conversation) as key:
            reward, failure, is_outage = await self._host.play(task, key, loop)
        if failure:
            kind = AgentOutageError if is_outage else AgentFailedError
            raise kind(explained(failure, self._config))
        return reward

    async def close(self) -> None:
        self._host.close()
        self._cleaner.close()
        await self._endpoint.close()


class _Host:
    """The handle on the process that plays all of a replica's episodes, on one event loop.

    Code that blocks that loop holds up every episode. Their clocks then stand still, and after the
    agent's timeout that code alone is interrupted.
    """

    def __init__(
        self, config: AgentConfig, url: str, folder: Path, startup_timeout_s: float
    ) -> None:
        self._timeout_s, self._startup_timeout_s = config.timeout_s, startup_timeout_s
        self._child = start_host(config, None, url=url, folder=str(folder), heartbeat_s=HEARTBEAT_S)
        self._pid: int | None = None
        """It is known once the environment has loaded."""
        self._heard_at = time.monotonic()
        self._episodes: dict[int, tuple[asyncio.Future[list[Any]], LoopConversation]] = {}
        self._episode_ids = itertools.count()
        self._connected = asyncio.Event()
        self._supervisor = asyncio.create_task(self._supervise())

    @property
    def has_ended(self) -> bool:
        return self._supervisor.done()

    async def play(self, task: str, key: str, loop: LoopConversation) -> list[Any]:
        """Return an episode's reward, its failure, and whether that is an outage."""
        episode_id, outcome = next(self._episode_ids), asyncio.Future[list[Any]]()
        self._episodes[episode_id] = outcome, loop
        try:
            await self._connected.wait()
            self._send("play", episode_id, task, key)
            return await outcome
        except asyncio.CancelledError:
            self._send("cancel", episode_id)
            raise
        finally:
            del self._episodes[episode_id]

    def close(self) -> None:
        self._child.kill(CLOSE_WAIT_S)

    def _send(self, *message: Any) -> None:
        if self._connected.is_set() and not self.has_ended:
            self._child.channel.send_json(message)

    async def _supervise(self) -> None:
        """Serve until the host fails, which is an outage for the episodes that it holds."""
        await self._child.channel.move_to_event_loop()
        self._connected.set()
        tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        first = done.pop()
        cause = str(first.exception() or first.result())
        ending = self._child.kill(wait_s=0 if cause else 1)
        for outcome, _ in self._episodes.values():
            if not outcome.done():
                outcome.set_result([None, cause or f"Its process ended with {ending}.", True])

    async def _listen(self) -> str:
        """Hand out the outcomes, and return the problem with which the host ends, if any."""
        while text := await self._child.channel.next_json(MAX_REQUEST_BYTES):
            self._heard_at = time.monotonic()
            match json.loads(text):
                case ["ready", pid]:
                    self._pid = pid
                case ["problem", problem]:
                    return problem
                case ["ended", episode_id, *ending] if episode_id in self._episodes:
                    with suppress(asyncio.InvalidStateError):  # It has just been cancelled.
                        self._episodes[episode_id][0].set_result(ending)
        return ""

    async def _watch(self) -> str:
        """Look after a host that is silent, and return the cause if it stays so."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            silent_s = time.monotonic() - self._heard_at
            if self._pid is None or silent_s > 2 * HEARTBEAT_S:
                for _, loop in self._episodes.values():
                    loop.restart_clock()
            if self._pid is None:
                if silent_s > self._startup_timeout_s:
                    return "Starting it outlasted reward.startup_timeout_s."
            elif silent_s > self._timeout_s + INTERRUPT_WAIT_S:
                return "Its code blocked all episodes, and could not be interrupted."
            elif silent_s > self._timeout_s:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGURG)
