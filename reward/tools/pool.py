"""Run tools outside the caller's process. A call that hangs, raises or crashes becomes a message."""

import asyncio
import itertools
import json
from contextlib import suppress
from typing import Any

from config.errors import UserError
from config.schema import MultiTurnConfig
from reward.spawn import kill, spawn
from reward.tools.loading import KEY
from reward.tools.process import LONGEST_MESSAGE, send

Outcome = tuple[str, float, str | None]
"""The output, a reward, and the kind of fault if there was one."""
Schemas = list[dict[str, Any]]


class _Process:
    def __init__(self, config: MultiTurnConfig, startup_timeout_s: float) -> None:
        self._popen, self._socket = spawn("reward.tools.process")
        self.calls: dict[int, asyncio.Future[Outcome]] = {}
        self.is_retired = False
        """It may be stuck, so it gets no new call and ends with its last."""
        self.started: asyncio.Future[Schemas] = asyncio.ensure_future(self._start(config, startup_timeout_s))

    async def _start(self, config: MultiTurnConfig, timeout_s: float) -> Schemas:
        reader, self.writer = await asyncio.open_connection(sock=self._socket, limit=LONGEST_MESSAGE)
        send(self.writer, [config.tool_config_path, config.function_tool_path, config.max_tool_response_length])
        answer = f"{KEY}: importing the tools crashed their process, or outlasted reward.startup_timeout_s."
        with suppress(TimeoutError, ValueError, OSError):
            answer = json.loads(await asyncio.wait_for(reader.readline(), timeout_s))
        if isinstance(answer, str):
            self.end()
            raise UserError(answer)
        self._listener = asyncio.ensure_future(self._listen(reader))
        return answer

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError):
            async for line in reader:
                number, *outcome = json.loads(line)
                if (call := self.calls.get(number)) and not call.done():
                    call.set_result(tuple(outcome))
        self.end()

    def end(self) -> None:
        if self._popen.returncode is None:
            self.is_retired, ending = True, kill(self._popen)
            (self.writer if hasattr(self, "writer") else self._socket).close()
            for call in [call for call in self.calls.values() if not call.done()]:
                call.set_result((f"The tool's process ended with {ending}.", 0.0, "exception"))


class ToolPool:
    """Its processes start with the first call, and end with the thread that made it."""

    def __init__(self, config: MultiTurnConfig, startup_timeout_s: float, schemas: Schemas) -> None:
        self._config, self._startup_timeout_s = config, startup_timeout_s
        self._names = [schema["function"]["name"] for schema in schemas]
        self._processes: list[_Process] = []
        self._numbers = itertools.count()

    async def call(self, name: str, arguments: dict[str, Any], options: dict[str, Any]) -> Outcome:
        if name not in self._names:
            return f"There is no tool named {name:.50}. There are: {', '.join(self._names) or 'none'}.", 0.0, "unknown"
        process, number = self._least_busy(), next(self._numbers)
        process.calls[number] = outcome = asyncio.get_running_loop().create_future()
        try:
            await asyncio.shield(process.started)
            send(process.writer, [number, name, arguments, options])
            return await asyncio.wait_for(outcome, self._config.tool_timeout_s)
        except TimeoutError:
            process.is_retired = True
            return f"The tool gave no answer within {self._config.tool_timeout_s:g} s.", 0.0, "timeout"
        except UserError as error:
            return str(error), 0.0, "exception"
        finally:
            del process.calls[number]
            if process.is_retired and not process.calls:
                process.end()

    def close(self) -> None:
        for process in self._processes:
            process.end()

    def _least_busy(self) -> _Process:
        self._processes = [process for process in self._processes if not process.is_retired]
        while len(self._processes) < self._config.tool_processes:
            self._processes.append(_Process(self._config, self._startup_timeout_s))
        return min(self._processes, key=lambda process: len(process.calls))


def read_schemas(config: MultiTurnConfig, startup_timeout_s: float) -> Schemas:
    """Raises a UserError unless the tools load."""

    async def ask() -> Schemas:
        schemas = await (process := _Process(config, startup_timeout_s)).started
        process.end()
        return schemas

    return asyncio.run(ask())
