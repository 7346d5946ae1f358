"""The user's agent in the agent service, with its endpoint and its processes."""

from typing import Any

from config.schema import AgentConfig
from rollout.chat.interface import AgentFailedError
from rollout.endpoint.server import Endpoint
from rollout.environments.agents.episodes import FunctionProcess, run_command
from rollout.environments.agents.handles import Launcher
from rollout.environments.agents.printed_score import printed_reward
from rollout.environments.loop import LoopConversation
from tandem_internal.pool import Pool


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
        self._launcher = Launcher(config, self._endpoint.url, startup_timeout_s)
        self._functions = Pool(lambda: FunctionProcess(self._launcher))

    async def start(self) -> None:
        await self._endpoint.start()

    async def run(self, loop: LoopConversation) -> Any:
        """Run one episode, and return the agent's reward, if any."""
        try:
            with self._endpoint.opened(loop.conversation) as key:
                if not self.is_command:
                    return await self._functions.idle().run(loop, key)
                last_line = await run_command(self._launcher, loop.conversation.row, key)
            return printed_reward(last_line, loop.conversation, self._counts_printed_score)
        except AgentFailedError as error:
            raise type(error)(self._launcher.explained(str(error))) from None
        finally:
            self._functions.close_retired()

    async def close(self) -> None:
        self._functions.close()
        self._launcher.close()
        await self._endpoint.close()
