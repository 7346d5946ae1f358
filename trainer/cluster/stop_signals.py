"""Handle SIGTERM and SIGUSR1, which ask the run to save a checkpoint and exit."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from config.errors import TemporaryError
from tandem_internal.machine import STOP_SIGNALS


class StoppedError(TemporaryError):
    """The run was stopped by a signal, and can be resumed by starting it again."""


class StopSignals:
    """A handler that turns the first stop signal into a `StoppedError`, at once or when safe."""

    def __init__(self) -> None:
        self._received = ""
        """The name of the first stop signal, once there is one."""
        self._is_deferred = self._has_interrupted = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Install the handler for the duration of the block."""
        previous_handlers = {
            number: signal.signal(number, self._receive) for number in STOP_SIGNALS
        }
        try:
            yield
        except Exception:
            # Raised inside a library, a `StoppedError` can come out as any other error.
            if self._has_interrupted:
                raise StoppedError(f"Stopped by {self._received}.") from None
            raise
        finally:
            for number, handler in previous_handlers.items():
                # A second signal must not cut the exit short.
                signal.signal(number, signal.SIG_IGN if self._received else handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only record a signal within the block. `check` raises for it where stopping is safe."""
        self.check()  # A library may have swallowed the error of an earlier signal.
        self._is_deferred, self._has_interrupted = True, False
        try:
            yield
        finally:
            self._is_deferred = False

    def check(self) -> None:
        """Raise `StoppedError` if a stop signal has been received."""
        if self._received:
            raise StoppedError(f"Stopped by {self._received}.")

    def _receive(self, number: int, _: object) -> None:
        if not self._received:
            self._received = signal.Signals(number).name
            if not self._is_deferred:
                self._has_interrupted = True
                self.check()
