"""Decide when an episode that has met an outage starts again."""

import asyncio
from collections.abc import Awaitable, Callable

from config.schema import RewardConfig
from rollout.chat.conversation import Conversation
from rollout.chat.interface import AgentFailedError


class AgentOutageError(AgentFailedError):
    """An agent has failed for a reason that the policy cannot have caused."""


class OutageRetries:
    """The retries of one rollout's episodes.

    A few rows that always fail must not hold up every step, so the long waits are only for an
    outage that hits many.
    """

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._running = self._failing = self._most_running = 0
        self._has_worked = False
        """Until an episode has ended well, the cause is more likely a mistake, which should be
        reported soon."""

    async def run(self, attempt: Callable[[], Awaitable[Conversation]]) -> Conversation:
        """Run an episode until it meets no outage or has no retry left. Return its last try."""
        self._most_running = max(self._most_running, self._running + 1) if self._running else 1
        self._running += 1
        try:
            conversation = await attempt()
            if conversation.trace.is_outage:
                conversation = await self._retry(attempt, conversation)
        finally:
            self._running -= 1
        self._has_worked |= not conversation.trace.is_outage
        return conversation

    async def _retry(
        self, attempt: Callable[[], Awaitable[Conversation]], conversation: Conversation
    ) -> Conversation:
        self._failing += 1
        try:
            for retry in range(self._config.max_retries):
                is_widespread = self._failing > self._config.max_failure_ratio * self._most_running
                if not retry or (is_widespread and self._has_worked):
                    await asyncio.sleep(self._config.wait_before(retry))
                conversation = await attempt()
                conversation.trace.counts["agent/retries"] = retry + 1
                if not conversation.trace.is_outage:
                    break
        finally:
            self._failing -= 1
        return conversation
