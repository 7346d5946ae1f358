"""The caller's handle on one tool process."""

import asyncio
import base64
import itertools
import json
import pickle
from contextlib import suppress
from typing import Any, NamedTuple

from config.errors import UserError
from rollout.chat.tool_values import Outcome
from rollout.environments.tools.files import KEY, ToolSources
from rollout.environments.tools.process import LOST, MAX_MESSAGE_BYTES, UNSENT, send
from tandem_internal.spawn import kill, spawn

Schemas = list[dict[str, Any]]
"""The tools' schemas, in OpenAI's format."""


class Call(NamedTuple):
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]
    episode: dict[str, Any]
    """The attributes of verl's `agent_data`."""


class ToolProcess:
    """A tool process, with the calls that are in flight there."""

    def __init__(
        self, sources: ToolSources, environment: dict[str, str], startup_timeout_s: float
    ) -> None:
        self._popen, self._socket = spawn("rollout.environments.tools.process", environment)
        self._timeout_s, self._call_ids = sources.config.tool_timeout_s, itertools.count()
        self.calls: dict[int, asyncio.Future[Outcome]] = {}
        self.is_retired = False
        """Whether it may be stuck or has lost a session. It then gets no new call, and is stopped
        after its last."""
        self.calls_at_end = 0
        """How many calls were in flight when it ended."""
        self.unrepeatable: list[str] = []
        """The tools that say that they must not be called twice."""
        self.started: asyncio.Future[Schemas] = asyncio.ensure_future(
            self._start(sources, startup_timeout_s)
        )
        """It raises a `UserError` if the tools do not load."""
        # A process that no call waits for may fail to start, and asyncio would log that.
        self.started.add_done_callback(lambda started: started.cancelled() or started.exception())

    async def call(self, call: Call) -> Outcome:
        call_id = next(self._call_ids)
        self.calls[call_id] = result = asyncio.get_running_loop().create_future()
        try:
            await asyncio.shield(self.started)
            if not result.done():
                send(self._writer, [call_id, *call])
            outcome = await asyncio.wait_for(result, self._timeout_s)
            self.is_retired |= outcome.fault in (LOST, UNSENT)
            return outcome
        except TimeoutError:
            self.is_retired = True
            return Outcome(
                f"The tool gave no answer within {self._timeout_s:g} s.", fault="timeout"
            )
        finally:
            del self.calls[call_id]
            if self.is_retired and not self.calls:
                self.stop()

    def forget(self, episode_id: str) -> None:
        if not self.is_retired and self.started.done():
            send(self._writer, episode_id)

    def stop(self) -> None:
        """Kill the process, and fail the calls that are still waiting for it."""
        if self._popen.returncode is None:
            self.is_retired, self.calls_at_end = True, len(self.calls)
            exit_reason = kill(self._popen)
            # There is no writer until `_start` has connected.
            getattr(self, "_writer", self._socket).close()
            for call in self.calls.values():
                if not call.done():
                    call.set_result(
                        Outcome(f"The tool's process ended with {exit_reason}.", fault=LOST)
                    )

    async def _start(self, sources: ToolSources, timeout_s: float) -> Schemas:
        answer: Any = (
            f"{KEY}: importing the tools crashed their process, or outlasted "
            "reward.startup_timeout_s."
        )
        with suppress(TimeoutError, ValueError, OSError):
            reader, self._writer = await asyncio.open_connection(
                sock=self._socket, limit=MAX_MESSAGE_BYTES
            )
            send(self._writer, base64.b64encode(pickle.dumps(sources)).decode())
            answer = json.loads(await asyncio.wait_for(reader.readline(), timeout_s))
        if isinstance(answer, str):
            self.stop()
            raise UserError(answer)
        self._listener = asyncio.ensure_future(self._listen(reader))
        schemas, self.unrepeatable = answer
        return schemas

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError):
            async for line in reader:
                call_id, *outcome = json.loads(line)
                if (call := self.calls.get(call_id)) and not call.done():
                    call.set_result(Outcome(*outcome))
        self.stop()
