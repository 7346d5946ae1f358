"""The futures of a session, whose errors cannot go unnoticed."""

import asyncio
import concurrent.futures
from collections.abc import Generator
from typing import Any, TypeVar

Result = TypeVar("Result")


class Future(concurrent.futures.Future[Result]):
    """The result of a call: `result()` waits for it, and so does `await`.

    If it fails and is dropped before anyone has asked, its error goes to the list `unnoticed`.
    """

    def __init__(self, unnoticed: list[BaseException]) -> None:
        super().__init__()
        self._unnoticed = unnoticed
        self._was_asked = False

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._was_asked = True
        return error

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()

    def report_if_unnoticed(self) -> None:
        is_unread = self.done() and not (self._was_asked or self.cancelled())
        if is_unread and (error := self.exception()):
            self._unnoticed.append(error)

    __del__ = report_if_unnoticed
