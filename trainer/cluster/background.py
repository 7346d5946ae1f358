"""A thread that keeps separate engines supplied while the driver's main thread trains."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


class Background:
    """Work that is repeated on another thread.

    The two threads take turns with what it touches, and need no locks.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "generation")
        self._should_stop = threading.Event()
        self._running: tuple[Callable[[], None], Future[None]] | None = None

    def start(self, work: Callable[[], None]) -> None:
        """Call `work` again and again, until `stop`. Each call must be brief."""
        self._should_stop.clear()
        self._running = work, self._thread.submit(self._repeat, work)

    def stop(self) -> None:
        """Wait for the current call, and raise the error that has ended the work, if one has."""
        running, self._running = self._running, None
        self._should_stop.set()
        if running:
            running[1].result()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Keep the work from running within the block."""
        running = self._running
        self.stop()
        yield
        if running:
            self.start(running[0])

    def close(self) -> None:
        self._should_stop.set()
        self._thread.shutdown()

    def _repeat(self, work: Callable[[], None]) -> None:
        while not self._should_stop.is_set():
            work()
