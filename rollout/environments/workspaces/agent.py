"""A command that plays each episode in a workspace."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from config.errors import UserError
from config.schema import AgentConfig
from rollout.chat.conversation import Conversation
from rollout.chat.interface import AgentFailedError, LimitReachedError
from rollout.environments.agents.user_agent import UserAgent
from rollout.environments.loop import LoopConversation
from rollout.environments.outages import AgentOutageError
from rollout.environments.workspaces.processes import Access, Ending
from rollout.environments.workspaces.workspace import Workspace, Workspaces

TICK_S = 0.1
UNFINISHED = "agent/unfinished_commands"


class WorkspaceAgent(UserAgent):
    """Its reward is the verifier's. What the command prints never counts."""

    def __init__(self, config: AgentConfig, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self._command, self._tick_s = config.command or "", min(1.0, config.timeout_s / 4)
        self._workspaces = Workspaces(config, self._launcher)

    async def run(self, loop: LoopConversation) -> Any:
        conversation = loop.conversation
        try:
            async with self._workspaces.opened(conversation.row) as workspace:
                async with self._outside_timeout(loop):
                    await workspace.set_up()
                ending = await self._play(workspace, conversation)
                has_verifier = bool(workspace.task.verifier.command)
                if ending.failure and not (conversation.trace.replies and has_verifier):
                    raise AgentFailedError(ending.described(f"The agent {ending.failure}."))
                _note_unfinished(conversation, ending)
                async with self._outside_timeout(loop):
                    return await _reward(workspace, conversation) if has_verifier else None
        except (UserError, OSError) as error:
            conversation.trace.note_failure(f"The workspace has failed: {error}")
            return None

    async def close(self) -> None:
        await super().close()
        self._workspaces.close()

    async def _play(self, workspace: Workspace, conversation: Conversation) -> Ending:
        endpoint = self._endpoint
        with endpoint.opened(conversation) as key:
            access = Access(key, endpoint.url, endpoint.serving, partial(_sleep, conversation))
            return await workspace.run_agent(self._command, access)

    @asynccontextmanager
    async def _outside_timeout(self, loop: LoopConversation) -> AsyncIterator[None]:
        """Keep the agent's timeout from running out, during steps that have one of their own."""

        async def tick() -> None:
            while True:
                loop.restart_clock()
                await asyncio.sleep(self._tick_s)

        ticking = asyncio.create_task(tick())
        try:
            yield
        finally:
            ticking.cancel()
            loop.restart_clock()


async def _reward(workspace: Workspace, conversation: Conversation) -> Any:
    if not conversation.trace.replies:
        return None
    try:
        return await workspace.verify()
    except AgentOutageError:
        raise
    except AgentFailedError as error:
        # If it were raised, the runner would excuse it after a refusal at the episode's limit.
        conversation.trace.note_failure(str(error))
        return None


def _note_unfinished(conversation: Conversation, ending: Ending) -> None:
    """Count a command that has failed. As in Harbor, its work is scored all the same."""
    conversation.trace.counts[UNFINISHED] += bool(ending.failure)
    if ending.failure and not isinstance(conversation.last_refusal, LimitReachedError):
        conversation.trace.note(
            f"An agent {ending.failure}, and the verifier has scored what it had done until then. "
            f"{UNFINISHED} counts these."
        )


async def _sleep(conversation: Conversation, seconds: float) -> None:
    """Wait, but do not count the time in which the agent waits for the model.

    That depends on the other episodes, and includes the updates of an asynchronous run.
    """
    while seconds > 0:
        start = time.monotonic()
        await asyncio.sleep(min(seconds, max(TICK_S, min(seconds / 100, 1.0))))
        seconds -= 0 if conversation.is_answering else time.monotonic() - start
