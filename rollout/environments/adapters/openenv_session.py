"""One session with an OpenEnv server, over its WebSocket.

OpenEnv's own client reconnects when it finds the socket closed, and then steps an environment that
was never reset.
"""

import json
from contextlib import suppress
from typing import Any

from config.errors import first_line
from config.secrets import redacted
from rollout.environments.adapters.classes import OutageError

CONNECT_TIMEOUT_S = 60
MAX_MESSAGE_BYTES = 2**27


class ServerError(Exception):
    """The server has answered with an error."""

    failure_kind = "policy"

    def __init__(self, details: dict[str, Any]) -> None:
        problems = [
            f"{'.'.join(map(str, own['loc']))}: {own['msg']}" for own in details.get("errors") or ()
        ]
        super().__init__("; ".join(problems) or details.get("message"))
        self.code, self.max_sessions = details.get("code"), details.get("max_sessions")


class Session:
    """A connection, which is one instance of the environment. A lost one raises `OutageError`."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        self._url, self._losses = url, (OSError, WebSocketException)
        try:
            # A server that is busy with the model's action answers no ping, and that must not look
            # like an outage.
            self._socket = connect(
                f"ws{url.rstrip('/').removeprefix('http')}/ws",
                additional_headers=headers,
                open_timeout=CONNECT_TIMEOUT_S,
                ping_interval=None,
                max_size=MAX_MESSAGE_BYTES,
            )
        except self._losses as error:
            raise self._outage("cannot be reached", error) from None

    def request(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Send a `reset` or a `step`, and return the `observation`, `reward` and `done`."""
        # A server that refuses the session says why before it closes.
        with suppress(*self._losses):
            self._socket.send(json.dumps({"type": kind, "data": data}))
        try:
            answer = json.loads(self._socket.recv())
        except self._losses as error:
            raise self._outage("has dropped the session", error) from None
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return answer["data"]

    def close(self) -> None:
        """End the session, and wait until the server has freed its place."""
        with suppress(*self._losses):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(CONNECT_TIMEOUT_S)
        self._socket.close()

    def _outage(self, event: str, error: BaseException) -> OutageError:
        return OutageError(redacted(f"The OpenEnv server {self._url} {event}: {first_line(error)}"))
