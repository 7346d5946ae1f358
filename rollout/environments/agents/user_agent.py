"""The user's agent in the agent service, with its endpoint and its processes."""

from typing import Any

from config.schema import AgentConfig
from rollout.chat.interface import AgentFailedError
from rollout.endpoint.server import Endpoint
from rollout.environments.agents.episodes import FunctionPool, run_command
from rollout.environments.agents.handles import Launcher
from rollout.environments.agents.printed_score import printed_reward
from rollout.environments.agents.programs import ProgramSettings
from rollout.environments.loop import LoopConversation


def launcher_for(config: AgentConfig, url: str, startup_timeout_s: float) -> Launcher:
    """Start the process that loads the agent, or raise a `UserError` that says why it does not
    load."""
    settings = ProgramSettings(
        config.command, config.path, config.name, config.openenv_url, url, config.openenv_headers
    )
    return Launcher(settings, startup_timeout_s, config.pass_env)


class UserAgent:
    """A command, a function or an environment. Its async methods run on the agents' event loop."""

    def __init__(
        self, config: AgentConfig, startup_timeout_s: float, has_reward_function: bool
    ) -> None:
        self.is_command = bool(config.command)
        self._counts_printed_score = (
            not has_reward_function if config.printed_score is None else config.printed_score
        )
        self._endpoint = Endpoint(config.host)
        self._launcher = launcher_for(config, self._endpoint.url, startup_timeout_s)
        self._functions = None if config.command else FunctionPool(self._launcher)

    async def start(self) -> None:
        await self._endpoint.start()

    async def run(self, loop: LoopConversation) -> Any:
        """Run one episode, and return the agent's reward, if any."""
        try:
            return await self._run(loop)
        except AgentFailedError as error:
            raise type(error)(self._launcher.explained(str(error))) from None

    async def _run(self, loop: LoopConversation) -> Any:
        with self._endpoint.opened(loop.conversation) as key:
            if self._functions:
                return await self._functions.run(loop, key)
            last_line = await run_command(self._launcher, loop.conversation.row, key)
        return printed_reward(last_line, loop.conversation, self._counts_printed_score)

    async def close(self) -> None:
        if self._functions:
            self._functions.close()
        self._launcher.close()
        await self._endpoint.close()
