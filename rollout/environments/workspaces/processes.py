"""Run one program of a workspace, and wait until it and all that it has started are gone."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout.environments.agents.handles import AgentProcess, Launcher
from rollout.environments.outages import AgentOutageError
from tandem_internal.channel import Channel

KILL_WAIT_S = 30.0
SHOWN_CHARACTERS = 3000
NO_KEY = "<no key>"


@dataclass(frozen=True)
class Program:
    command: list[str]
    variables: dict[str, str] | None = None
    """None stands for the job's, without its secrets."""
    input: str = ""
    is_offline: bool = False
    timeout_s: float | None = None


@dataclass(frozen=True)
class Access:
    """How an agent's program reaches the model."""

    key: str
    url: str
    serving: Callable[[socket.socket], AbstractAsyncContextManager[None]]
    """It serves the endpoint on one more socket."""
    sleep: Callable[[float], Awaitable[None]]
    """It waits for so many seconds of the agent's own time."""


class Ending(NamedTuple):
    failure: str | None
    """The rest of a sentence about the program, such as `ended with exit status 1`."""
    printed: str
    log: str

    def described(self, sentence: str) -> str:
        """Return the end of the log, with the sentence put before its last line's words."""
        *earlier, last = self.log.strip()[-SHOWN_CHARACTERS:].split("\n")
        return "\n".join([*earlier, f"{sentence} {last}".strip()])


async def run_program(launcher: Launcher, program: Program, access: Access | None = None) -> Ending:
    own_end, other_end = socket.socketpair()
    with other_end:
        key = access.key if access else NO_KEY
        process = AgentProcess(launcher, key, other_end.fileno(), forwards_output=False)
    sleep = access.sleep if access else asyncio.sleep
    ended: asyncio.Future[Any] = process.ended
    feeding = asyncio.create_task(_feed(own_end, program, access))
    timer = asyncio.ensure_future(sleep(program.timeout_s or float("inf")))
    try:
        await asyncio.wait([ended, timer], return_when=asyncio.FIRST_COMPLETED)
        is_late = not ended.done()
    finally:
        process.kill()
        for task in (timer, feeding):
            task.cancel()
        await asyncio.wait([ended, feeding], timeout=KILL_WAIT_S)
        own_end.close()
    if not ended.done():
        raise TimeoutError(
            f"{program.command[0]} still runs {KILL_WAIT_S:g} s after it was killed."
        )
    failure = ended.result()
    if process.is_outage:
        raise AgentOutageError(failure)
    if is_late:
        failure = f"was stopped after {program.timeout_s:g} s"
    failure = failure and failure.removeprefix("The agent ").removesuffix(".")
    return Ending(failure, process.text(process.stdout), process.shown(process.stderr))


async def _feed(connection: socket.socket, program: Program, access: Access | None) -> None:
    """Send the program its input, and serve the endpoint in its network until cancelled."""
    loop = asyncio.get_running_loop()
    request = {name: getattr(program, name) for name in ("command", "variables", "is_offline")}
    async with AsyncExitStack() as cleanup:
        with suppress(ConnectionError):  # The program's own ending says why it has not listened.
            Channel(connection).send_json(request)
            connection.setblocking(False)
            for descriptor in await _descriptors(connection) if program.is_offline else ():
                listener = cleanup.enter_context(socket.socket(fileno=descriptor))
                if access:
                    await cleanup.enter_async_context(access.serving(listener))
                else:
                    listener.close()
            await loop.sock_sendall(connection, program.input.encode(errors="replace"))
            connection.shutdown(socket.SHUT_WR)
        await loop.create_future()


async def _descriptors(connection: socket.socket) -> list[int]:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)
    return socket.recv_fds(connection, 1, 1)[1]
