"""One client's requests by id: those that are unfinished, and the replies of the others."""

import asyncio
import time
import traceback
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from google.protobuf.message import Message
from pydantic import BaseModel
from tinker import types

from config.errors import RunError, UserError, first_line, printable
from config.log import log
from config.schema.serve import ServeConfig

T = TypeVar("T")
Answer: TypeAlias = BaseModel | Message
KEPT_AFTER_POLL_S = 300.0
"""A reply may be lost on its way, and the client then asks again."""
BYTES_PER_REQUEST = 1000
"""About what the bookkeeping of a request takes."""


class Reply(NamedTuple):
    body: bytes
    content_type: str

    @classmethod
    def of(cls, answer: Answer) -> "Reply":
        if isinstance(answer, BaseModel):
            return cls(answer.model_dump_json().encode(), "application/json")
        return cls(answer.SerializeToString(), "application/x-protobuf")

    @classmethod
    def of_error(cls, error: BaseException) -> "Reply":
        category = types.RequestErrorCategory
        whose = category.User if isinstance(error, UserError) else category.Server
        return cls.of(types.RequestFailedResponse(error=explained(error), category=whose))


async def awaited(call: Future[T]) -> T:
    """Return the result of a session's call."""
    try:
        return await asyncio.wrap_future(call)
    except KeyboardInterrupt:  # It would end the event loop before any client is told.
        raise RunError("It was interrupted.") from None


def explained(error: BaseException) -> str:
    """Return what a client is told of an error. One that nobody has foreseen is logged too."""
    if isinstance(error, UserError):
        return printable(str(error))
    if not isinstance(error, RunError):
        log.error("error: A request has failed. %s", "".join(traceback.format_exception(error)))
    return printable(f"The server has failed or is stopping: {first_line(error)}")


@dataclass
class _Request:
    work: asyncio.Future[Answer] | None
    reply: asyncio.Future[Reply]
    size: int
    digest: bytes


class Results:
    """It holds a client to its limits, and keeps each reply until it has surely arrived."""

    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        self._requests: dict[str, _Request] = {}
        self._collected: dict[str, float] = {}
        """When each reply was first sent, with the oldest first."""
        self._unfinished = 0
        self._size = 0

    def is_repeat(self, request_id: str, digest: bytes = b"") -> bool:
        """Return whether this request has come before. Raise if another one has had its id."""
        earlier = self._requests.get(request_id)
        if earlier and earlier.digest != digest:
            raise UserError(
                "Two different requests have the same seq_id. To use a sampling client in another "
                "process, pickle it instead of forking."
            )
        return earlier is not None

    def require_room(self, size: int) -> None:
        """Raise unless the client may queue a request that takes `size` bytes."""
        config = self._config
        if self._unfinished >= config.max_queued:
            raise UserError(
                f"This client has the {config.max_queued:,} unfinished requests of "
                "serve.max_queued. Wait for some results, or raise it."
            )
        self.require_memory(size)

    def require_memory(self, size: int) -> None:
        config = self._config
        most = config.max_client_mb * 1e6 - size - BYTES_PER_REQUEST
        while self._size > most >= 0 and self._collected:
            self._forget(next(iter(self._collected)))
        if self._size > most:
            raise UserError(
                f"With this request of {size / 1e6:.3g} MB, the client's requests and uncollected "
                f"results would pass the {config.max_client_mb:g} MB of serve.max_client_mb. Wait "
                "for some results, send less at once, or raise it."
            )

    def add(
        self, request_id: str, work: asyncio.Future[Answer], size: int = 0, digest: bytes = b""
    ) -> None:
        reply = asyncio.get_running_loop().create_future()
        self._requests[request_id] = _Request(work, reply, size, digest)
        self._unfinished += 1
        self._size += size + BYTES_PER_REQUEST
        work.add_done_callback(partial(self._finish, request_id))

    async def poll(self, request_id: str, timeout_s: float) -> Reply | None:
        """Return a request's reply, or None if it has none within the time."""
        if not (request := self._requests.get(request_id)):
            raise UserError("The server does not have this result, or has already delivered it.")
        await asyncio.wait([request.reply], timeout=timeout_s)
        if not request.reply.done():
            return None
        if request_id in self._requests:
            self._collected.setdefault(request_id, time.monotonic())
        return request.reply.result()

    def cancel(self, request_id: str) -> None:
        """Abandon a request whose reply nobody waits for, if its work is a task of its own."""
        request = self._requests.get(request_id)
        if request and isinstance(request.work, asyncio.Task):
            request.work.cancel()

    def cancel_all(self) -> None:
        for request_id in self._requests:
            self.cancel(request_id)

    def forget_delivered(self) -> None:
        oldest = time.monotonic() - KEPT_AFTER_POLL_S
        for request_id in [key for key, sent in self._collected.items() if sent < oldest]:
            self._forget(request_id)

    def _finish(self, request_id: str, work: asyncio.Future[Answer]) -> None:
        request = self._requests[request_id]
        cancelled = UserError("The request was cancelled, or its client has been closed.")
        error = cancelled if work.cancelled() else work.exception()
        reply = Reply.of_error(error) if error else Reply.of(work.result())
        self._unfinished -= 1
        self._size += len(reply.body) - request.size
        request.work, request.size = None, len(reply.body)
        request.reply.set_result(reply)
        if work.cancelled():
            self._collected[request_id] = time.monotonic()

    def _forget(self, request_id: str) -> None:
        del self._collected[request_id]
        self._size -= self._requests.pop(request_id).size + BYTES_PER_REQUEST
