"""Run tools in processes, and find out whether a failure is the call's own or an outage."""

import asyncio
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any

from config.errors import UserError
from config.schema import MultiTurnConfig
from rollout.chat.tool_values import OUTAGE, Outcome
from rollout.environments.tool_errors import DOUBT
from rollout.environments.tools.files import ToolSources
from rollout.environments.tools.handle import Schemas, ToolProcess
from rollout.environments.tools.process import LOST, SUSPECTED, UNSENT
from rollout.environments.withheld import variables_without_secrets, withheld_advice
from tandem_internal.pool import Pool

RETRY_DELAYS_S = (1.0, 4.0)
"""The waits before a call that has met an outage is made again."""
FINAL_FAULTS = {LOST: "exception", UNSENT: OUTAGE, SUSPECTED: OUTAGE}
"""What a fault counts as if it lasts through all attempts."""


class ToolClient:
    """The processes that run tools.

    They start with the first call, and end with the thread that made that call.
    """

    def __init__(
        self, config: MultiTurnConfig, startup_timeout_s: float, pass_env: Collection[str] = ()
    ) -> None:
        self._config = config
        self._startup_timeout_s = startup_timeout_s
        self._pass_env = pass_env
        self._variables = variables_without_secrets(pass_env)
        self._pool = Pool(self._new_process, config.tool_processes)
        self._homes: dict[str, ToolProcess] = {}
        """The process that holds each episode's state."""
        self._unrepeatable: set[str] = set()
        self._answered = Counter[str]()
        """How many calls of each tool have succeeded."""
        self._spare = Pool(self._new_process, 1)
        """The process in which the suspects of a crash run, one at a time under the lock."""
        self._spare_lock = asyncio.Lock()
        self._suspects = 0

    async def call(self, name: str, arguments: dict[str, Any], episode: dict[str, Any]) -> Outcome:
        """Run a tool.

        `episode` holds the attributes of verl's `agent_data`. A failure is returned, not raised.
        """
        outcome = await self._attempt(name, arguments, episode)
        answered = self._answered[name]
        for delay_s in RETRY_DELAYS_S:
            if outcome.fault in (OUTAGE, SUSPECTED) and name not in self._unrepeatable:
                answered = self._answered[name]
                await asyncio.sleep(delay_s)
                outcome = await self._attempt(name, arguments, episode)
        if not outcome.fault:
            self._answered[name] += 1
            return outcome
        advice = withheld_advice(outcome.text, self._pass_env)
        # A tool that answers others while it fails this call each time is in service.
        if outcome.fault == SUSPECTED and self._answered[name] > answered:
            return outcome._replace(fault="exception", note=advice or DOUBT)
        fault = FINAL_FAULTS.get(outcome.fault, outcome.fault)
        return outcome._replace(fault=fault, note=advice or outcome.note)

    async def read_schemas(self) -> Schemas:
        """Load the tools in a temporary process and return their schemas, or raise a UserError."""
        try:
            return await self._spare.least_busy().started
        except UserError as error:
            advice = withheld_advice(str(error), self._pass_env)
            raise UserError(f"{error} {advice}".rstrip()) from None
        finally:
            self.close()

    def forget(self, episode_id: str) -> None:
        """Free the state that an episode's tools have kept."""
        if process := self._homes.pop(episode_id, None):
            process.forget(episode_id)

    def close(self) -> None:
        self._pool.close()
        self._spare.close()

    async def _attempt(
        self, name: str, arguments: dict[str, Any], episode: dict[str, Any]
    ) -> Outcome:
        has_servers = self._config.mcp_config_path
        try:
            process = self._home_of(episode["request_id"])
            outcome = await process.call(name, arguments, episode)
            self._unrepeatable.update(process.unrepeatable)
            if has_servers and outcome.fault in (LOST, UNSENT, "timeout"):
                await _require_servers(self._pool)
            # Another call may have crashed the process, or a session was lost before this call.
            may_be_innocent = outcome.fault == LOST and (process.calls_at_end > 1 or has_servers)
            if outcome.fault == UNSENT or (may_be_innocent and name not in self._unrepeatable):
                return await self._call_alone(name, arguments, episode)
            return outcome
        except (UserError, OSError) as error:
            # A new process cannot be started, or cannot load the tools.
            return Outcome(str(error), fault=OUTAGE)

    async def _call_alone(
        self, name: str, arguments: dict[str, Any], episode: dict[str, Any]
    ) -> Outcome:
        """Make a call again where no other one runs, so that a second crash is its own."""
        self._suspects += 1
        try:
            async with self._spare_lock:
                process = self._spare.least_busy()
                outcome = await process.call(name, arguments, episode)
                process.forget(episode["request_id"])
                if self._config.mcp_config_path and outcome.fault in (LOST, "timeout"):
                    # The other processes may have connected before this loss, and prove nothing.
                    await _require_servers(self._spare)
                return outcome
        finally:
            self._suspects -= 1
            if not self._suspects:
                self._spare.close()

    def _home_of(self, episode_id: str) -> ToolProcess:
        if episode_id not in self._homes or self._homes[episode_id].is_retired:
            self._homes[episode_id] = self._pool.least_busy()
        return self._homes[episode_id]

    @cached_property
    def _sources(self) -> ToolSources:
        passed = {name: self._variables[name] for name in self._pass_env}
        return ToolSources.read(self._config, passed)

    def _new_process(self) -> ToolProcess:
        return ToolProcess(self._sources, self._variables, self._startup_timeout_s)


async def _require_servers(pool: Pool[ToolProcess]) -> None:
    """Raise a UserError unless the process that replaces a lost one can reach the MCP servers."""
    await asyncio.shield(pool.in_service()[-1].started)


def read_schemas(
    config: MultiTurnConfig, startup_timeout_s: float, pass_env: Collection[str] = ()
) -> Schemas:
    """Return the schemas of a run's tools, or raise a UserError if they do not load."""
    return asyncio.run(ToolClient(config, startup_timeout_s, pass_env).read_schemas())
