"""SIGTERM and SIGUSR1 ask the run to save and exit."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from config.errors import TemporaryError
from config.system.machine import STOP_SIGNALS


class StoppedError(TemporaryError):
    pass


class StopSignals:
    """A signal raises at once, except while it is `deferred`: then only `check` raises, where that is safe."""

    def __init__(self) -> None:
        self._received: signal.Signals | None = None
        self._is_deferred = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        earlier = {number: signal.signal(number, self._receive) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                # A second signal must not cut the exit short.
                signal.signal(number, signal.SIG_IGN if self._received else handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    def were_received(self) -> bool:
        return self._received is not None

    def check(self) -> None:
        if self._received:
            raise StoppedError(f"Stopped by {self._received.name}.")

    def _receive(self, number: int, _: object) -> None:
        if not self._received:
            self._received = signal.Signals(number)
            if not self._is_deferred:
                self.check()
