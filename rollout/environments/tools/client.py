"""Run tools outside the caller's process, and find out whether a failure is the call's own or an
outage."""

import asyncio
from collections import Counter
from collections.abc import Collection
from typing import Any

from config.errors import UserError
from config.schema import MultiTurnConfig
from rollout.chat.tool_values import OUTAGE, Outcome
from rollout.environments.tool_errors import DOUBT
from rollout.environments.tools.files import ToolSources
from rollout.environments.tools.handle import Call, Schemas, ToolProcess
from rollout.environments.tools.process import LOST, SUSPECTED, UNSENT
from rollout.environments.withheld import environment_without_secrets, withheld_advice

RETRY_DELAYS_S = (1.0, 4.0)
"""The waits before a call that has met an outage is made again."""


class ToolClient:
    """The processes that run tools.

    They start with the first call, and end with the thread that made that call.
    """

    def __init__(
        self, config: MultiTurnConfig, startup_timeout_s: float, pass_env: Collection[str] = ()
    ) -> None:
        self._config, self._startup_timeout_s, self._pass_env = config, startup_timeout_s, pass_env
        self._environment = environment_without_secrets(pass_env)
        self._sources: ToolSources | None = None
        self._homes: dict[str, ToolProcess] = {}
        """The process that holds each episode's state."""
        self._processes: list[ToolProcess] = []
        self._unrepeatable: set[str] = set()
        self._answered = Counter[str]()
        """How many calls of each tool have succeeded."""
        self._spare: ToolProcess | None = None
        """The process in which the suspects of a crash run one at a time."""
        self._spare_lock, self._suspects = asyncio.Lock(), 0

    async def call(self, name: str, arguments: dict[str, Any], episode: dict[str, Any]) -> Outcome:
        """Run a tool.

        `episode` holds the attributes of verl's `agent_data`. A failure is returned, not raised.
        """
        call = Call(name, arguments, episode)
        outcome = await self._attempt(call)
        answered = self._answered[name]
        for delay_s in RETRY_DELAYS_S:
            if outcome.fault in (OUTAGE, SUSPECTED) and name not in self._unrepeatable:
                answered = self._answered[name]
                await asyncio.sleep(delay_s)
                outcome = await self._attempt(call)
        if not outcome.fault:
            self._answered[name] += 1
            return outcome
        fault = {LOST: "exception", UNSENT: OUTAGE, SUSPECTED: OUTAGE}.get(
            outcome.fault, outcome.fault
        )
        # A tool that answers others while it fails this call each time is in service.
        if outcome.fault == SUSPECTED and self._answered[name] > answered:
            fault, outcome = "exception", outcome._replace(note=DOUBT)
        return outcome._replace(
            fault=fault, note=withheld_advice(outcome.text, self._pass_env) or outcome.note
        )

    async def read_schemas(self) -> Schemas:
        """Load the tools in a temporary process and return their schemas, or raise a UserError."""
        process = self._new_process()
        try:
            return await process.started
        except UserError as error:
            raise UserError(
                f"{error} {withheld_advice(str(error), self._pass_env)}".rstrip()
            ) from None
        finally:
            process.stop()

    def forget(self, episode_id: str) -> None:
        """Free the state that an episode's tools have kept."""
        if process := self._homes.pop(episode_id, None):
            process.forget(episode_id)

    def close(self) -> None:
        for process in filter(None, [*self._processes, *self._homes.values(), self._spare]):
            process.stop()

    async def _attempt(self, call: Call) -> Outcome:
        try:
            process = self._process_of(call.episode["request_id"])
            outcome = await process.call(call)
            self._unrepeatable.update(process.unrepeatable)
            # Another call may have crashed the process, and a session may have been lost before
            # this call.
            may_be_innocent = outcome.fault == LOST and (
                process.calls_at_end > 1 or self._config.mcp_config_path
            )
            if outcome.fault in (LOST, UNSENT, "timeout"):
                await self._require_servers()
            if outcome.fault == UNSENT or (may_be_innocent and call.name not in self._unrepeatable):
                return await self._call_alone(call)
            return outcome
        except (UserError, OSError) as error:
            # A new process cannot be started, or cannot load the tools.
            return Outcome(str(error), fault=OUTAGE)

    async def _require_servers(self) -> None:
        """Raise a UserError unless a new process can reach the MCP servers."""
        if self._config.mcp_config_path:
            self._replace_retired()
            await asyncio.shield(self._processes[-1].started)

    async def _call_alone(self, call: Call) -> Outcome:
        """Make a call again where no other one runs, so that a second crash is its own."""
        self._suspects += 1
        try:
            async with self._spare_lock:
                if not self._spare or self._spare.is_retired:
                    self._spare = self._new_process()
                outcome = await self._spare.call(call)
                self._spare.forget(call.episode["request_id"])
                if outcome.fault in (LOST, "timeout") and self._config.mcp_config_path:
                    # The pool's processes may have connected before this loss, so they prove
                    # nothing.
                    self._spare = self._new_process()
                    await asyncio.shield(self._spare.started)
                return outcome
        finally:
            self._suspects -= 1
            if self._spare and not self._suspects:
                self._spare.stop()

    def _process_of(self, episode_id: str) -> ToolProcess:
        if episode_id not in self._homes or self._homes[episode_id].is_retired:
            self._replace_retired()
            self._homes[episode_id] = min(self._processes, key=lambda process: len(process.calls))
        return self._homes[episode_id]

    def _replace_retired(self) -> None:
        self._processes = [process for process in self._processes if not process.is_retired]
        while len(self._processes) < self._config.tool_processes:
            self._processes.append(self._new_process())

    def _new_process(self) -> ToolProcess:
        passed = {name: self._environment[name] for name in self._pass_env}
        self._sources = self._sources or ToolSources.read(self._config, passed)
        return ToolProcess(self._sources, self._environment, self._startup_timeout_s)


def read_schemas(
    config: MultiTurnConfig, startup_timeout_s: float, pass_env: Collection[str] = ()
) -> Schemas:
    """Return the schemas of a run's tools, or raise a UserError if they do not load."""
    return asyncio.run(ToolClient(config, startup_timeout_s, pass_env).read_schemas())
