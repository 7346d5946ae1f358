"""Run tools outside the caller's process. A call that hangs, raises or crashes becomes a message for the model."""

import asyncio
import itertools
import json
from contextlib import suppress
from typing import Any

from config.errors import UserError
from config.schema import MultiTurnConfig
from config.system.spawn import kill, spawn
from reward.tools.loading import KEY
from reward.tools.process import MAX_MESSAGE_BYTES, send

Outcome = tuple[str, list[str], float, str | None, dict[str, Any]]
"""A call's text, its images, its reward, the kind of fault if it failed, and the `extra_fields` of its episode."""
Schemas = list[dict[str, Any]]
"""The tools' schemas, in OpenAI's format."""


class _Process:
    """The caller's handle on one tool process, with the calls that are in flight there."""

    def __init__(self, config: MultiTurnConfig, startup_timeout_s: float) -> None:
        self._popen, self._socket = spawn("reward.tools.process")
        self.calls: dict[int, asyncio.Future[Outcome]] = {}
        self.is_retired = False
        """Whether the process may be stuck. It then gets no new call, and is stopped after its last one."""
        self.started: asyncio.Future[Schemas] = asyncio.ensure_future(self._start(config, startup_timeout_s))

    async def _start(self, config: MultiTurnConfig, timeout_s: float) -> Schemas:
        reader, self.writer = await asyncio.open_connection(sock=self._socket, limit=MAX_MESSAGE_BYTES)
        paths = config.tool_config_path, config.function_tool_path, config.mcp_config_path
        send(self.writer, [*paths, config.max_tool_response_length])
        answer = f"{KEY}: importing the tools crashed their process, or outlasted reward.startup_timeout_s."
        with suppress(TimeoutError, ValueError, OSError):
            answer = json.loads(await asyncio.wait_for(reader.readline(), timeout_s))
        if isinstance(answer, str):
            self.stop()
            raise UserError(answer)
        self._listener = asyncio.ensure_future(self._listen(reader))
        return answer

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError):
            async for line in reader:
                call_id, *outcome = json.loads(line)
                if (call := self.calls.get(call_id)) and not call.done():
                    call.set_result(tuple(outcome))
        self.stop()

    def stop(self) -> None:
        """Kill the process, and fail the calls that are still waiting for it."""
        if self._popen.returncode is None:
            self.is_retired = True
            exit_reason = kill(self._popen)
            getattr(self, "writer", self._socket).close()  # There is no writer until `_start` has connected.
            for call in self.calls.values():
                if not call.done():
                    call.set_result((f"The tool's process ended with {exit_reason}.", [], 0.0, "exception", {}))


class ToolPool:
    """The processes that run tools. They start with the first call, and end with the thread that made that call."""

    def __init__(self, config: MultiTurnConfig, startup_timeout_s: float) -> None:
        self._config, self._startup_timeout_s = config, startup_timeout_s
        self._homes: dict[str, _Process] = {}
        """The process that holds each episode's state."""
        self._processes: list[_Process] = []
        self._call_ids = itertools.count()

    async def call(self, name: str, arguments: dict[str, Any], episode: dict[str, Any]) -> Outcome:
        """Run a tool. `episode` holds the attributes of verl's `agent_data`. A failure is returned, not raised."""
        process, call_id = self._process_of(episode["request_id"]), next(self._call_ids)
        process.calls[call_id] = outcome = asyncio.get_running_loop().create_future()
        try:
            await asyncio.shield(process.started)
            send(process.writer, [call_id, name, arguments, episode])
            return await asyncio.wait_for(outcome, self._config.tool_timeout_s)
        except TimeoutError:
            process.is_retired = True
            return f"The tool gave no answer within {self._config.tool_timeout_s:g} s.", [], 0.0, "timeout", {}
        except UserError as error:
            return str(error), [], 0.0, "exception", {}
        finally:
            del process.calls[call_id]
            if process.is_retired and not process.calls:
                process.stop()

    def forget(self, episode_id: str) -> None:
        """Free the state that an episode's tools have kept."""
        process = self._homes.pop(episode_id, None)
        if process and not process.is_retired and process.started.done():
            send(process.writer, episode_id)

    def close(self) -> None:
        for process in self._processes:
            process.stop()

    def _process_of(self, episode_id: str) -> _Process:
        if episode_id not in self._homes or self._homes[episode_id].is_retired:
            self._homes[episode_id] = self._least_busy()
        return self._homes[episode_id]

    def _least_busy(self) -> _Process:
        self._processes = [process for process in self._processes if not process.is_retired]
        while len(self._processes) < self._config.tool_processes:
            self._processes.append(_Process(self._config, self._startup_timeout_s))
        return min(self._processes, key=lambda process: len(process.calls))


def read_schemas(config: MultiTurnConfig, startup_timeout_s: float) -> Schemas:
    """Load the tools in a temporary process and return their schemas, or raise a UserError if they do not load."""

    async def ask() -> Schemas:
        process = _Process(config, startup_timeout_s)
        schemas = await process.started
        process.stop()
        return schemas

    return asyncio.run(ask())
