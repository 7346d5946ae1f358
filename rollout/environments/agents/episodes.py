"""Run an episode in a process: a new one for a command, and an idle one for a function."""

import asyncio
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
from tandem_internal.channel import Channel
from tandem_internal.child import how_it_ended
from tandem_internal.json_values import to_json_value

ROW_FIELDS = ("messages", "data_source", "ground_truth", "extra_info")
QUICK_METHODS = (
    "has_turns_left",
    "add",
    "restart",
    "add_reward",
    "count_call",
    "mark",
    "keep_environment",
    "wait_in_line",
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
        fields = {name: to_json_value(row[name]) for name in ROW_FIELDS}
        transport.write(json.dumps(fields).encode() + b"\n")
        transport.close()
        if failure := await asyncio.shield(process.ended):
            says_outage = failure.endswith(f" {how_it_ended(os.EX_TEMPFAIL)}.")
            raise _error_of(process, failure, says_outage)
    return process.text(process.stdout).rstrip().rpartition("\n")[2]


def _error_of(process: AgentProcess, failure: str, says_outage: bool = False) -> AgentFailedError:
    """Return an error whose last line holds both the failure and the agent's own last words."""
    *earlier, last = process.shown(process.stderr).strip()[-SHOWN_CHARACTERS:].split("\n")
    kind = AgentOutageError if says_outage or process.is_outage else AgentFailedError
    return kind("\n".join([*earlier, f"{failure} {last}".strip()]))


class FunctionProcess:
    """A process that runs a function's episodes, one at a time.

    Reusing it spares each episode its libraries' lazy start-up.
    """

    def __init__(self, launcher: Launcher) -> None:
        own_end, other_end = socket.socketpair()
        with other_end:
            # It gets a key with each episode.
            self._process = AgentProcess(launcher, "none", other_end.fileno(), forwards_output=True)
        self._channel = Channel(own_end, unpickles=False)
        self.calls: list[str] = []
        """The key of the episode that is running, if one is."""
        self._is_reusable = False
        """Whether its last episode has ended in good order, and has left no process running."""

    @property
    def is_retired(self) -> bool:
        return not self._is_reusable or self._process.ended.done()

    async def run(self, loop: LoopConversation, key: str) -> Any:
        """Answer the function's requests until it returns, and return its result."""
        self._is_reusable = False
        self.calls.append(key)
        self._process.begin_episode(key)
        answers: dict[int, asyncio.Task[None]] = {}
        try:
            await self._channel.move_to_event_loop()
            # The agent unpickles the row within the episode, so that an error there is its failure.
            self._channel.send(["episode", key, pickle.dumps(loop.conversation.row)])
            while text := await self._channel.next_json(MAX_REQUEST_BYTES):
                match json.loads(text.replace(key.encode(), HIDDEN_KEY.encode())):
                    case ["call", call_id, method, arguments]:
                        answers = {old: task for old, task in answers.items() if not task.done()}
                        answer = self._answer(loop, call_id, method, arguments)
                        answers[call_id] = asyncio.create_task(answer)
                    case ["cancel", call_id] if call_id in answers:
                        answers.pop(call_id).cancel()
                    case ["ended", reward, failure, is_outage, has_children]:
                        self._process.drain()
                        self._is_reusable = not has_children
                        if failure:
                            raise (AgentOutageError if is_outage else AgentFailedError)(failure)
                        return reward
            failure = await asyncio.shield(self._process.ended)
            raise _error_of(self._process, failure or "The agent ended its process.")
        finally:
            self.calls.clear()
            for task in answers.values():
                task.cancel()

    def close(self) -> None:
        self._process.kill()
        self._channel.close()

    async def _answer(
        self, loop: LoopConversation, call_id: int, method: str, arguments: dict[str, Any]
    ) -> None:
        try:
            self._channel.send_json(["result", call_id, await _result(loop, method, arguments)])
        except RefusedError as error:
            self._channel.send_json(
                ["refused", call_id, str(error), isinstance(error, LimitReachedError)]
            )
        except Exception as error:
            # The agent might catch this, and the episode must fail regardless.
            loop.conversation.trace.note_failure(traceback.format_exc().rstrip())
            self._channel.send_json(["refused", call_id, f"{type(error).__name__}: {error}", False])


async def _result(loop: LoopConversation, method: str, arguments: dict[str, Any]) -> Any:
    if method == "generate":
        return asdict(await loop.generate(**arguments))
    if method == "call_tool":
        output = await loop.call_tool(ToolCall(**arguments))
        return output, output.images
    assert method in QUICK_METHODS
    return getattr(loop, method)(**arguments)
