"""Limit what one client has in the engines, which serve their requests first come, first served."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager


class Window:
    """A number of places, which requests take in the order of their arrival."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._places = asyncio.Semaphore(size)
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def taking(self, count: int) -> AsyncIterator[None]:
        async with AsyncExitStack() as places:
            # Two requests that each held a part of their places could wait for ever.
            async with self._turn:
                for _ in range(min(count, self._size)):
                    await places.enter_async_context(self._places)
            yield
