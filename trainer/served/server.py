"""Requests to one model server, which run on a thread while the driver does other work.

- A request that fails is retried, and keeps its slot meanwhile. So an outage adds no load.
- A request is given up only while the driver waits. A server that is back by then has cost nothing.
- A request ends with a checked answer or with a `StopError`, and never with a made-up value.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import aiohttp
import msgspec

from config.errors import StopError, UserError, first_line, one_line
from config.log import log
from config.schema import RequestConfig, ServedConfig
from config.secrets import HIDDEN, remember

T = TypeVar("T")
Check = Callable[[], None]
"""It raises if a wait has become pointless."""
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 8.0
CHECK_INTERVAL_S = 0.5
CONNECT_TIMEOUT_S = 20.0
LONGEST_ASKED_PAUSE_S = 60.0
MOST_OWN_FAILURES = 5


class ModelCard(msgspec.Struct):
    """What a server says of one of its models."""

    id: str
    root: str | None = None
    """The path or hub id from which it was loaded."""
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class RefusedError(StopError):
    """The server works, and does not take a request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class StuckError(StopError):
    """One request keeps failing, while the server answers another."""


class _BusyError(ConnectionError):
    """The server asks for fewer requests, and perhaps for a pause of some seconds."""

    def __init__(self, message: str, retry_after: str) -> None:
        super().__init__(message)
        asked_s = float(retry_after) if retry_after.replace(".", "", 1).isdecimal() else 0
        self.pause_s = min(asked_s, LONGEST_ASKED_PAUSE_S)


class Server:
    """A client of the server that the config's `section` names. `limits_key` names its limits."""

    def __init__(
        self, section: str, served: ServedConfig, limits: RequestConfig, limits_key: str
    ) -> None:
        assert served.url
        self.section = section
        self.served = served
        self.url = served.url.rstrip("/").removesuffix("/v1")
        self.label = f"The server of {section} ({self.url})"
        self._limits, self._limits_key = limits, limits_key
        self._api_key = _api_key(section, served.api_key_env)
        self._slots = asyncio.Semaphore(limits.max_concurrent)
        self._open: set[Future[Any]] = set()
        self._patience_s = math.inf
        """For how long a request may go on failing. It is finite only while the driver waits."""
        self._given_up: StopError | None = None
        self._is_failing = False

    def models(self, wait_s: float, check: Check = lambda: None) -> list[ModelCard]:
        """Return the server's models, after waiting that long for it to start."""
        deadline, has_said = time.monotonic() + wait_s, False
        while True:
            timeout_s = min(self._limits.timeout_s, CONNECT_TIMEOUT_S)
            attempt = asyncio.run_coroutine_threadsafe(
                self._send("/v1/models", None, timeout_s), _event_loop()
            )
            try:
                return msgspec.json.decode(attempt.result(), type=_ModelList).data
            except msgspec.DecodeError:
                raise RefusedError(
                    f"{self.label} does not list its models as vLLM does. Check the url."
                ) from None
            except ConnectionError as error:
                cause = str(error)
            if time.monotonic() >= deadline:
                raise StopError(
                    f"{self.label} has not answered within {wait_s:g} s: {cause}. Start it, or "
                    f"check the url. A launch waits for {self._limits_key}.startup_timeout_s."
                )
            if not has_said:
                log.info(
                    "%s does not answer yet: %s. Waiting up to %g s.", self.label, cause, wait_s
                )
                has_said = True
            time.sleep(CHECK_INTERVAL_S)
            check()

    def submit(self, path: str, body: dict[str, Any], read: Callable[[bytes], T]) -> Future[T]:
        """Start a request. `read` turns its answer into the result, or raises `ValueError`."""
        return self.start(self.request(path, body, read))

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine that awaits one `request` or several."""
        future = asyncio.run_coroutine_threadsafe(work, _event_loop())
        self._open.add(future)
        future.add_done_callback(self._open.discard)
        return future

    def results(self, futures: Collection[Future[T]], check: Check = lambda: None) -> list[T]:
        """Wait for these requests. If that fails, all of the server's requests are cancelled."""
        # The scheduler's thread reads finished requests, and must not end the main thread's wait.
        if not all(future.done() for future in futures):
            self._wait_for(futures, check)
        return [future.result() for future in futures]

    def _wait_for(self, futures: Collection[Future[T]], check: Check) -> None:
        self._given_up, self._patience_s = None, self._limits.outage_timeout_s
        try:
            for future in futures:
                while not wait([future], CHECK_INTERVAL_S).done:
                    # Other requests may hold all slots, so any one's failure ends the wait.
                    if self._given_up:
                        raise self._given_up
                    check()
                future.result()
        except BaseException:
            for future in self._open.copy():
                future.cancel()
            raise
        finally:
            self._patience_s = math.inf

    async def request(
        self,
        path: str,
        body: dict[str, Any],
        read: Callable[[bytes], T],
        control: dict[str, Any] | None = None,
    ) -> T:
        """Send a request until it succeeds.

        `control` is the body of a harmless one. While that succeeds, a failure is no outage.
        """
        async with self._slots:
            failing_since, pause_s, own_failures = math.inf, FIRST_PAUSE_S, 0
            while True:
                is_busy = False
                try:
                    result = read(await self._send(path, body, self._limits.timeout_s))
                except _BusyError as error:
                    cause, pause_s, is_busy = str(error), max(pause_s, error.pause_s), True
                except ConnectionError as error:
                    cause = str(error)
                except ValueError as error:
                    cause = f"its answer is unusable: {self._quoted(str(error))}"
                else:
                    self._note_success(was_failing=failing_since < math.inf)
                    return result
                failing_since = min(failing_since, time.monotonic())
                # A limit on tokens would let the small control pass, and says nothing of this one.
                if control and not is_busy and await self._answers(path, control, read):
                    failing_since, own_failures = time.monotonic(), own_failures + 1
                else:
                    self._note_failure(cause, time.monotonic() - failing_since)
                if own_failures == MOST_OWN_FAILURES:
                    raise StuckError(f"{self.label} keeps failing on one request: {cause}.")
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    async def _answers(self, path: str, body: dict[str, Any], read: Callable[[bytes], Any]) -> bool:
        timeout_s = min(self._limits.timeout_s, CONNECT_TIMEOUT_S)
        with suppress(ConnectionError, ValueError, RefusedError):
            read(await self._send(path, body, timeout_s))
            return True
        return False

    def _note_success(self, was_failing: bool) -> None:
        if was_failing and self._is_failing:
            self._is_failing = False
            log.info("%s answers again.", self.label)

    def _note_failure(self, cause: str, seconds: float) -> None:
        """Warn of an outage as it begins, and end the driver's wait once it has lasted too long."""
        if seconds >= self._patience_s:
            self._given_up = StopError(
                f"{self.label} has been failing for {seconds:.0f} s: {cause}. Bring it back, and "
                f"start the same command again. {self._limits_key}.outage_timeout_s says how long "
                "a run waits."
            )
        elif not self._is_failing:
            self._is_failing = True
            log.warning("warning: %s has failed: %s. Its requests are retried.", self.label, cause)

    async def _send(self, path: str, body: dict[str, Any] | None, timeout_s: float) -> bytes:
        """Try once. A `ConnectionError` says that another try may succeed."""
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        timeout = aiohttp.ClientTimeout(timeout_s, sock_connect=CONNECT_TIMEOUT_S)
        try:
            # A connection is never reused, so none is stale after an update or a server's restart.
            async with aiohttp.request(
                "POST" if body else "GET",
                self.url + path,
                json=body,
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                status, content = response.status, await response.read()
        except TimeoutError:
            raise ConnectionError(f"{path} has timed out") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ConnectionError(self._quoted(first_line(error))) from None
        if status == 200:
            return content
        answer = f"{path} gives status {status}, {self._quoted(_error_message(content))!r}"
        if status == 429:
            raise _BusyError(answer, response.headers.get("Retry-After", ""))
        if status >= 500 or status == 408:
            raise ConnectionError(answer)
        cure = f" Check the API key that {self.section}.api_key_env names."
        raise RefusedError(
            f"{self.label} refuses a request: {answer}.{cure if status in (401, 403) else ''}",
            status,
        )

    def _quoted(self, text: str) -> str:
        """Return a server's words fit for a message. They may repeat the key."""
        text = text.replace(self._api_key, HIDDEN) if self._api_key else text
        return one_line(text)[:300]


def _api_key(section: str, variable: str | None) -> str:
    if not variable:
        return ""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(
            f"{section}.api_key_env names {variable}, which is not set, or holds more than one "
            "line of plain text. Export the server's key under that name."
        )
    remember(key)
    return key


def _error_message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return content.decode(errors="replace")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop of all requests. Its thread never keeps the process from ending."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="served models", daemon=True).start()
    return loop
