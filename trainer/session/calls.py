"""The calls that wait for a session's main thread, in one queue for each policy."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from config.errors import UserError


@dataclass(eq=False)
class Call:
    """One call of a verb, with the future that its caller holds."""

    run: Callable[["Call"], Any]
    is_sampling: bool = False
    """Whether `run` only hands the call to the engines. Otherwise it returns the result."""
    folder: Path | None = None
    """The folder that it reads or writes. Such calls keep their order across queues."""
    future: Future[Any] = field(default_factory=Future)

    def execute(self) -> None:
        """Run the call. A user's mistake fails only its future, and any other error is raised."""
        # A sample's future stays pending, so that it can be cancelled while the engines run it.
        if not (self.is_sampling or self.future.set_running_or_notify_cancel()):
            return
        try:
            result = self.run(self)
        except UserError as error:
            self.fail(error)
        except BaseException as error:
            self.fail(error)
            raise
        else:
            if not self.is_sampling:
                self.succeed(result)

    def succeed(self, result: Any) -> None:
        with suppress(InvalidStateError):  # The caller may have cancelled it.
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class CallQueues:
    """Queues that take turns, so that a policy with many calls does not hold up the others."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[Call]] = {}
        self._by_folder: dict[Path, list[Call]] = {}
        self._lock = threading.Lock()
        self._has_news = threading.Event()
        self._closed_by: BaseException | None = None

    @property
    def is_closed(self) -> bool:
        return self._closed_by is not None

    def add(self, queue: Hashable, call: Call) -> Future[Any]:
        with self._lock:
            if not (error := self._closed_by):
                self._queues.setdefault(queue, deque()).append(call)
                if call.folder:
                    self._by_folder.setdefault(call.folder, []).append(call)
        if error:
            call.fail(error)
        self._has_news.set()
        return call.future

    def take(self, is_wanted: Callable[[Call], bool]) -> Call | None:
        """Return the first call of the queue that has waited longest, among the wanted ones."""
        with self._lock:
            for name, call in self._ready():
                if is_wanted(call):
                    (calls := self._queues.pop(name)).popleft()
                    if calls:
                        self._queues[name] = calls
                    self._leave_folder(call)
                    return call
        return None

    def has_computation(self) -> bool:
        """Return whether some queue's next call needs the models."""
        with self._lock:
            return any(not call.is_sampling for _, call in self._ready())

    def fail(self, queue: Hashable, error: BaseException) -> None:
        with self._lock:
            calls = self._queues.pop(queue, ())
            for call in calls:
                self._leave_folder(call)
        for call in calls:
            call.fail(error)

    def wait(self, timeout_s: float) -> None:
        """Wait until a call has been added since the last wait."""
        self._has_news.wait(timeout_s)
        self._has_news.clear()

    def close(self, error: BaseException) -> None:
        """Fail all calls that wait, and all later ones."""
        with self._lock:
            self._closed_by = error = self._closed_by or error
            names = list(self._queues)
        for name in names:
            self.fail(name, error)
        self._has_news.set()

    def _ready(self) -> Iterator[tuple[Hashable, Call]]:
        for name, calls in self._queues.items():
            call = calls[0]
            if not call.folder or self._by_folder[call.folder][0] is call:
                yield name, call

    def _leave_folder(self, call: Call) -> None:
        if call.folder:
            self._by_folder[call.folder].remove(call)
            if not self._by_folder[call.folder]:
                del self._by_folder[call.folder]
