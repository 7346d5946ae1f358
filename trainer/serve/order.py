"""Run an adapter's requests one at a time, in the order of the numbers that its client gave
them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

Job = Callable[[], Awaitable[Any]]
GAP_TIMEOUT_S = 10.0
"""The SDK sends a request once the last is accepted, so one that is missing will hardly come."""


class NumberedJobs:
    """Jobs that may arrive in any order. The first has the number 0."""

    def __init__(self, on_gap: Callable[[int], None]) -> None:
        """`on_gap` gets the first number of each run of jobs that is given up on."""
        self._on_gap = on_gap
        self._next = 0
        self._waiting: dict[int, tuple[Job, asyncio.Future[Any]]] = {}
        self._changed = asyncio.Event()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._waiting)

    def has_had(self, number: int) -> bool:
        return number < self._next or number in self._waiting

    def add(self, number: int, job: Job) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self._waiting[number] = job, future
        self._changed.set()
        return future

    def close(self) -> None:
        """Let `run` return after the jobs that wait. A save may be among them."""
        self._is_closed = True
        self._changed.set()

    async def run(self) -> None:
        while await self._has_job():
            await self._wait_for_next()
            job, future = self._waiting.pop(self._next)
            self._next += 1
            try:
                future.set_result(await job())
            except Exception as error:
                future.set_exception(error)
            del job, future  # An idle adapter should not keep its last batch.

    async def _has_job(self) -> bool:
        await self._until(lambda: bool(self._waiting) or self._is_closed)
        return bool(self._waiting)

    async def _wait_for_next(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GAP_TIMEOUT_S):
                await self._until(lambda: self._next in self._waiting)
        if self._next not in self._waiting:
            self._on_gap(self._next)
            self._next = min(self._waiting)

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()
