"""Run the routes on a thread, since the session needs the main one."""

import asyncio
import logging
import resource
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from aiohttp import web

from config.errors import RunError, UserError, first_line
from config.log import warn_once
from trainer.serve.access import BACKLOG, Key
from trainer.serve.routes import Routes
from trainer.serve.store import Store
from trainer.session.session import Session

TIDY_EVERY_S = 1.0
LAST_REPLIES_S = 2.0
"""The time in which waiting clients are told that the server stops."""
STOP_TIMEOUT_S = 30.0
# aiohttp would log the lines of a malformed request, and the key may be among them.
SILENT = logging.Logger("tandem.serve.http", level=logging.CRITICAL + 1)


@contextmanager
def serving(session: Session, store: Store, key: Key, listener: socket.socket) -> Iterator[None]:
    """Answer requests within the block, which must call `session.run`."""
    _allow_many_connections()
    stop: Future[None] = Future()
    ended: Future[None] = Future()

    def run() -> None:
        try:
            ended.set_result(asyncio.run(_serve(session, store, key, listener, stop)))
        except BaseException as error:
            ended.set_exception(RunError(f"The server has failed: {first_line(error)}"))
            session.close()

    threading.Thread(target=run, name="serve", daemon=True).start()
    try:
        yield
    finally:
        stop.set_result(None)
        with suppress(TimeoutError):
            ended.result(STOP_TIMEOUT_S)


async def _serve(
    session: Session, store: Store, key: Key, listener: socket.socket, stop: Future[None]
) -> None:
    routes = Routes(session, store, key)
    runner = web.AppRunner(
        routes.application(),
        access_log=None,
        logger=SILENT,
        auto_decompress=False,
        shutdown_timeout=LAST_REPLIES_S,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        stopped = asyncio.wrap_future(stop)
        while not stopped.done():
            await asyncio.wait([stopped], timeout=TIDY_EVERY_S)
            routes.clients.tidy()
            try:
                store.delete_expired()
            except UserError as error:
                warn_once("expiry", "warning: An expired checkpoint stays. %s", error)
    finally:
        await runner.cleanup()


def _allow_many_connections() -> None:
    """Raise the limit on open files, which is often 1,024. Each awaited sample has a socket."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
