"""The caller's handle on one tool process."""

import asyncio
import itertools
import json
from contextlib import suppress
from typing import Any

from config.errors import UserError
from rollout.chat.tool_values import Outcome
from rollout.environments.tools.files import KEY, ToolSources
from rollout.environments.tools.process import LOST, MAX_MESSAGE_BYTES, UNSENT
from tandem_internal.child import Child

Schemas = list[dict[str, Any]]
"""The tools' schemas, in OpenAI's format."""


class ToolProcess(Child):
    """A tool process, with the calls that are in flight there."""

    def __init__(
        self, sources: ToolSources, variables: dict[str, str], startup_timeout_s: float
    ) -> None:
        super().__init__("rollout.environments.tools.process", variables)
        self._timeout_s = sources.config.tool_timeout_s
        self._call_ids = itertools.count()
        self.calls: dict[int, asyncio.Future[Outcome]] = {}
        self.is_retired = False
        """Whether it has ended, may be stuck or has lost a session."""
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

    async def call(self, name: str, arguments: dict[str, Any], episode: dict[str, Any]) -> Outcome:
        call_id = next(self._call_ids)
        self.calls[call_id] = result = asyncio.get_running_loop().create_future()
        try:
            await asyncio.shield(self.started)
            if not result.done():
                self.channel.send_json([call_id, name, arguments, episode])
            outcome = await asyncio.wait_for(result, self._timeout_s)
            if outcome.fault in (LOST, UNSENT):
                self.is_retired = True
            return outcome
        except TimeoutError:
            self.is_retired = True
            return Outcome(
                f"The tool gave no answer within {self._timeout_s:g} s.", fault="timeout"
            )
        finally:
            del self.calls[call_id]
            if self.is_retired and not self.calls:
                self.close()

    def forget(self, episode_id: str) -> None:
        if not self.is_retired and self.started.done():
            self.channel.send_json(episode_id)

    def close(self) -> None:
        """Kill the process, and fail the calls that are still waiting for it."""
        if self.process.returncode is None:
            self.is_retired = True
            self.calls_at_end = len(self.calls)
            lost = Outcome(f"The tool's process ended with {self.kill()}.", fault=LOST)
            for call_id in self.calls:
                self._resolve(call_id, lost)

    async def _start(self, sources: ToolSources, timeout_s: float) -> Schemas:
        answer: Any = (
            f"{KEY}: importing the tools crashed their process, or outlasted "
            "reward.startup_timeout_s."
        )
        with suppress(OSError, ValueError):
            await self.channel.move_to_event_loop()
            self.channel.send(sources)
            text = await asyncio.wait_for(self.channel.next_json(MAX_MESSAGE_BYTES), timeout_s)
            answer = json.loads(text)
        if isinstance(answer, str):
            self.close()
            raise UserError(answer)
        self._listener = asyncio.ensure_future(self._listen())
        schemas, self.unrepeatable = answer
        return schemas

    async def _listen(self) -> None:
        with suppress(OSError, ValueError):
            while text := await self.channel.next_json(MAX_MESSAGE_BYTES):
                call_id, *outcome = json.loads(text)
                self._resolve(call_id, Outcome(*outcome))
        self.close()

    def _resolve(self, call_id: int, outcome: Outcome) -> None:
        if (call := self.calls.get(call_id)) and not call.done():
            call.set_result(outcome)
