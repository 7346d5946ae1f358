"""Run one episode of the user's agent in a process: a new one for a command, and an idle one for a
function."""

import asyncio
import base64
import json
import os
import pickle
import socket
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from rollout.chat.interface import (
    MAX_REQUEST_BYTES,
    AgentFailedError,
    LimitReachedError,
    RefusedError,
)
from rollout.chat.tool_calls import ToolCall
from rollout.environments.agents.handles import HIDDEN_KEY, AgentProcess, Launcher
from rollout.environments.loop import LoopConversation
from rollout.environments.outages import AgentOutageError
from tandem_internal.json_values import to_json_value
from tandem_internal.spawn import how_it_ended

ROW_FIELDS = ("messages", "data_source", "ground_truth", "extra_info")
QUICK_METHODS = (
    "has_turns_left",
    "add",
    "restart",
    "add_reward",
    "count_call",
    "expect_rewards",
    "keep_environment",
    "wait_in_line",
    "leave_unfinished",
)
SHOWN_CHARACTERS = 3000


async def run_command(launcher: Launcher, row: dict[str, Any], key: str) -> str:
    """Run the command to its end, and return the last line that it has printed."""
    # A file could be read again by a shell that inherits it, and would show the model its ground
    # truth.
    reading_end, writing_end = os.pipe()
    process = AgentProcess(launcher, key, reading_end, forwards_output=False)
    os.close(reading_end)
    with ExitStack() as cleanup:
        cleanup.callback(process.kill)
        pipe = cleanup.enter_context(os.fdopen(writing_end, "wb"))
        transport, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, pipe)
        cleanup.callback(lambda: transport.abort() if transport.get_write_buffer_size() else None)
        transport.write(
            json.dumps({name: to_json_value(row[name]) for name in ROW_FIELDS}).encode() + b"\n"
        )
        transport.close()
        if failure := await asyncio.shield(process.ended):
            raise _error_of(
                process, failure, says_outage=failure.endswith(f" {how_it_ended(os.EX_TEMPFAIL)}.")
            )
    return process.text(process.stdout).rstrip().rpartition("\n")[2]


def _error_of(process: AgentProcess, failure: str, says_outage: bool = False) -> AgentFailedError:
    """Return an error whose last line holds both the failure and the agent's own last words."""
    *earlier, last = process.shown(process.stderr).strip()[-SHOWN_CHARACTERS:].split("\n")
    kind = AgentOutageError if says_outage or process.is_outage else AgentFailedError
    return kind("\n".join([*earlier, f"{failure} {last}".strip()]))


class FunctionProcess:
    """A process that runs a function's episodes, one at a time."""

    def __init__(self, launcher: Launcher, key: str) -> None:
        self._socket, other_end = socket.socketpair()
        with other_end:
            self.process = AgentProcess(launcher, key, other_end.fileno(), forwards_output=True)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.is_reusable = False
        """Whether its last episode has ended in good order, and has left no process running."""

    async def run(self, loop: LoopConversation, key: str) -> Any:
        """Answer the function's calls until it returns, and return its result."""
        self.is_reusable, calls = False, dict[int, asyncio.Task[None]]()
        self._streams = self._streams or await asyncio.open_connection(
            sock=self._socket, limit=MAX_REQUEST_BYTES
        )
        self.process.begin_episode(key)
        self._send("episode", key, base64.b64encode(pickle.dumps(loop.conversation.row)).decode())
        try:
            while line := await self._next_line():
                match json.loads(line.replace(key.encode(), HIDDEN_KEY.encode())):
                    case ["call", call_id, method, arguments]:
                        calls = {key: call for key, call in calls.items() if not call.done()}
                        calls[call_id] = asyncio.create_task(
                            self._answer(loop, call_id, method, arguments)
                        )
                    case ["cancel", call_id] if call_id in calls:
                        calls.pop(call_id).cancel()
                    case ["ended", reward, failure, kind, has_children]:
                        self.process.drain()
                        self.is_reusable = not has_children
                        if failure:
                            raise (
                                AgentOutageError if kind == "infrastructure" else AgentFailedError
                            )(failure)
                        return reward
            failure = await asyncio.shield(self.process.ended)
            raise _error_of(self.process, failure or "The agent ended its process.")
        finally:
            for call in calls.values():
                call.cancel()

    def close(self) -> None:
        self.process.kill()
        (self._streams[1] if self._streams else self._socket).close()

    async def _next_line(self) -> bytes:
        """Return the next message, or nothing if the process has ended."""
        assert self._streams
        try:
            line = await self._streams[0].readline()
        except ValueError:
            raise AgentFailedError(
                f"The agent sent more than {MAX_REQUEST_BYTES:,} bytes at once."
            ) from None
        except ConnectionError:
            return b""
        return line if line.endswith(b"\n") else b""

    def _send(self, *message: Any) -> None:
        assert self._streams
        self._streams[1].write(json.dumps(message, default=str).encode() + b"\n")

    async def _answer(
        self, loop: LoopConversation, call_id: int, method: str, arguments: dict[str, Any]
    ) -> None:
        try:
            self._send("result", call_id, await _result(loop, method, arguments))
        except RefusedError as error:
            self._send("refused", call_id, str(error), isinstance(error, LimitReachedError))
        except Exception as error:
            # The agent might catch this, and the episode must fail regardless.
            loop.conversation.trace.note_failure(traceback.format_exc().rstrip())
            self._send("refused", call_id, f"{type(error).__name__}: {error}", False)


async def _result(loop: LoopConversation, method: str, arguments: dict[str, Any]) -> Any:
    if method == "generate":
        return asdict(await loop.generate(**arguments))
    if method == "call_tool":
        output = await loop.call_tool(ToolCall(**arguments))
        return output, output.images
    assert method in QUICK_METHODS
    return getattr(loop, method)(**arguments)


class FunctionPool:
    """The idle processes of a function.

    Reusing them spares each episode its libraries' lazy start-up.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._idle: list[FunctionProcess] = []

    async def run(self, loop: LoopConversation, key: str) -> Any:
        while self._idle and self._idle[-1].process.ended.done():
            self._idle.pop().close()
        host = self._idle.pop() if self._idle else FunctionProcess(self._launcher, key)
        try:
            return await host.run(loop, key)
        finally:
            if host.is_reusable:
                self._idle.append(host)
            else:
                host.close()

    def close(self) -> None:
        for host in self._idle:
            host.close()
