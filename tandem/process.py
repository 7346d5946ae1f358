"""Run a command in a process of its own.

Show what it prints, call the callbacks for it, and raise its errors.
"""

import codecs
import os
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from tandem.errors import RunError, TemporaryError, UserError
from tandem_internal.child import Child
from tandem_internal.step import Step

Callback = Callable[[Step], object]
ERRORS: dict[str, type[Exception]] = {
    "user": UserError,
    "temporary": TemporaryError,
    "run": RunError,
}
POLL_S = 0.2


def run_command(
    command: str, arguments: list[str], callbacks: Sequence[Callback] = ()
) -> dict[str, Any]:
    """Return what the command reports at its end.

    If anything interrupts the wait, the run first saves and stops.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("callbacks must be a list of functions, each of which takes a step.")
    child = _Command(callbacks, trains=command not in ("evaluate", "report"))
    try:
        child.channel.send((command, arguments, bool(callbacks)))
        child.serve()
    except BaseException:
        child.stop()
        raise
    finally:
        child.close()
    if child.callback_error:
        raise child.callback_error
    match child.outcome:
        case ("done", result):
            return result
        case (kind, message):
            raise ERRORS[kind](message)
    raise child.unexplained_end()


class CommandProcess(Child, ABC):
    """One of Tandem's processes, whose output is shown as the caller's.

    Ctrl-C reaches only the caller. There is no keeper, since the process ends by itself, and saves
    first, if its caller dies.
    """

    def __init__(self, module: str) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        # On a terminal the command draws its bars itself. A notebook shows only what is written to
        # `sys.stdout`.
        is_terminal = sys.stdout is sys.__stdout__ and os.isatty(1) and os.isatty(2)
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        streams: dict[str, Any] = {"stdin": None} if is_terminal else piped
        super().__init__(module, is_kept=False, is_trusted=True, **streams)
        self._sources: list[Any] = [self.channel, *filter(None, [self.process.stdout])]

    def serve(self) -> None:
        """Go on until the process has ended.

        A process that it has left behind may keep its output open.
        """
        while True:
            has_ended = self.process.poll() is not None
            ready = wait(self._sources, 0 if has_ended else POLL_S)
            if has_ended and not ready:
                return
            for source in ready:
                if not (self._receive() if source is self.channel else self._forward_output()):
                    self._sources.remove(source)

    def close(self) -> None:
        self.channel.close()
        if self.process.stdout:
            self.process.stdout.close()

    def unexplained_end(self) -> RunError:
        return RunError(
            f"Tandem's process ended with the status {self.process.returncode}. It may have run "
            "out of memory."
        )

    def _forward_output(self) -> bool:
        assert self.process.stdout
        chunk = os.read(self.process.stdout.fileno(), 2**16)
        # The caller's output may be ASCII, which is no reason to end a run.
        with suppress(UnicodeEncodeError):
            print(self._decode(chunk), end="", flush=True)
        return bool(chunk)

    @abstractmethod
    def _receive(self) -> bool:
        """Read one message, and return whether more may come."""


class _Command(CommandProcess):
    """The process of a command, which may call back after each step."""

    def __init__(self, callbacks: Sequence[Callback], trains: bool) -> None:
        super().__init__("trainer.python_call")
        self.outcome: tuple[str, Any] | None = None
        self.callback_error: BaseException | None = None
        self._callbacks = callbacks
        self._trains = trains

    def stop(self) -> None:
        """Have the run save and stop. A second interruption ends it without saving."""
        self._callbacks = ()
        self.process.send_signal(signal.SIGTERM)
        when = " after this step, with a checkpoint" if self._trains else ""
        print(f"Stopping{when}. Interrupt again to stop at once.", flush=True)
        try:
            self.serve()
        except KeyboardInterrupt:
            self.process.send_signal(signal.SIGINT)
            self.serve()

    def _receive(self) -> bool:
        try:
            kind, content = self.channel.receive()
        except OSError:
            return False
        if kind == "step":
            self._call_back(*content)
        else:
            self.outcome = kind, content
        return True

    def _call_back(self, number: int, metrics: dict[str, float]) -> None:
        is_open = True

        def episodes() -> list[dict[str, Any]]:
            if not is_open:
                raise UserError(
                    "A step's episodes can be fetched only while its callbacks run. Read them "
                    "there."
                )
            self.channel.send("episodes")
            return self.channel.receive()

        step = Step(number, dict(metrics), episodes)
        try:
            for callback in self._callbacks:
                callback(step)
            metrics = {
                str(name): value if type(value) is int else float(value)
                for name, value in step.metrics.items()
            }
        except BaseException as error:  # It is raised once the run has saved what it has learnt.
            self.callback_error, step.wants_stop = error, True
        is_open = False
        self.channel.send((metrics, step.wants_save, step.wants_stop))
