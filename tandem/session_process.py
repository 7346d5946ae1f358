"""The process in which a session runs, and the calls that it has yet to answer."""

import concurrent.futures
import itertools
import pickle
import queue
import socket
import subprocess
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from tandem.errors import UserError
from tandem.futures import Future
from tandem.pickling import pickled, portable
from tandem.process import ERRORS, CommandProcess
from tandem_internal.session_values import NewAdapter

# A call that has begun is finished first, and Ray takes a while to stop.
CLOSE_TIMEOUT_S = 60.0
CLOSED = "The session has been closed."


class SessionProcess(CommandProcess):
    """Threads write its calls and read its answers. See `trainer.session_call`."""

    def __init__(self, arguments: list[str]) -> None:
        super().__init__("trainer.session_call")
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._unnoticed: list[BaseException] = []
        self._answered: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._ended_by: Exception | None = None
        self._is_finished = False
        started: Future[Any] = Future(self._unnoticed)
        self._pending: dict[int, Future[Any]] = {0: started}
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox.put(arguments)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()
        try:
            self.first_adapter: NewAdapter | None = started.result()
        except BaseException:
            self.finish(waits=False)
            raise

    def call(self, verb: str, weights: Any, *arguments: Any) -> Future[Any]:
        """Send a call, or raise the error of an earlier one whose future was dropped unread."""
        if self._is_finished:
            raise UserError(CLOSED)
        try:
            if verb != "save":  # Whoever has caught an error may well want to save.
                self._raise_unnoticed()
            arguments = tuple(
                portable(one, "The loss") if callable(one) else one for one in arguments
            )
            # They are pickled apart, so that the call can be answered even if they cannot be read.
            code = pickled(arguments, f"The arguments of {verb}")
        except Exception as error:
            if verb == "forward_backward":
                self._send("invalidate_gradient", weights, pickle.dumps([str(error)]))
            raise
        return self._send(verb, weights, code)

    def finish(self, waits: bool, raises: bool = False) -> None:
        """End the process, if it `waits` only after all calls but samples.

        If it `raises`, that is the first error that nobody has read.
        """
        if self._is_finished:
            return
        self._is_finished = True
        try:
            if waits:
                concurrent.futures.wait([one for one in [*self._pending.values()] if one.running()])
            if raises:
                for future in list(self._answered):
                    future.report_if_unnoticed()
                self._raise_unnoticed()
        finally:
            self._ended_by = self._ended_by or UserError(CLOSED)
            self._outbox.put(None)
            try:
                self.process.wait(CLOSE_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self.process.kill()
            self._reader.join()

    def _raise_unnoticed(self) -> None:
        if self._unnoticed:
            error = self._unnoticed[0]
            self._unnoticed.clear()
            error.add_note("This is the error of an earlier call, whose result was never read.")
            raise error

    def _send(self, verb: str, weights: Any, code: bytes) -> Future[Any]:
        # The next `optim_step` reports a pass's error, so it need not be raised twice.
        future: Future[Any] = Future([] if verb == "forward_backward" else self._unnoticed)
        number = next(self._numbers)
        if verb == "sample":
            future.add_done_callback(partial(self._pass_on_cancellation, number))
        else:  # It cannot be cancelled, since a pass that is left out would change the gradient.
            future.set_running_or_notify_cancel()
        with self._lock:
            if self._ended_by:
                raise self._ended_by
            self._pending[number] = future
            self._outbox.put((number, verb, weights, code))
        return future

    def _pass_on_cancellation(self, number: int, future: concurrent.futures.Future[Any]) -> None:
        if future.cancelled():
            self._pending.pop(number, None)
            self._outbox.put((number, "cancel", None, b""))

    def _write(self) -> None:
        """Send the calls. On the caller's thread, Ctrl-C could cut a message in half."""
        with suppress(OSError):  # The reader then fails their futures, with the cause.
            for message in iter(self._outbox.get, None):
                self.channel.send(message)
            self.channel.socket.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        try:
            self.serve()
        finally:
            with self._lock:
                self._ended_by = self._ended_by or self.unexplained_end()
            for number in list(self._pending):
                self._resolve(number, self._ended_by)
            self.close()

    def _receive(self) -> bool:
        try:
            number, kind, content = self.channel.receive()
        except OSError:
            return False
        if kind == "done":
            self._resolve(number, None, content)
        elif number in self._pending:
            self._resolve(number, ERRORS[kind](content))
        elif not number:
            self._ended_by = ERRORS[kind](content)
        return True

    def _resolve(self, number: int, error: Exception | None, result: Any = None) -> None:
        if not (future := self._pending.pop(number, None)):
            return
        self._answered.add(future)
        with suppress(concurrent.futures.InvalidStateError):  # It has just been cancelled.
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)
