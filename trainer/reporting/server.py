"""Serve the report on loopback, to whoever has the token in its URL.

A request names a part of the report and never a file, so nothing else on the machine can be read.
"""

import hmac
import json
import re
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs

from config.errors import UserError
from trainer.reporting.contents import Key
from trainer.reporting.embedding import as_json
from trainer.reporting.following import Follower
from trainer.reporting.page import render_page, render_sections

# The port is free, since a tunnel may have another. A site that points its own name at this
# machine still sends that name.
OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class ReportServer(ThreadingHTTPServer):
    """The server of one report, which it reads again whenever a run has changed."""

    def __init__(self, follower: Follower, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"--port: {port} cannot be used ({getattr(error, 'strerror', error)}). Name "
                "another, or leave it out to get a free one."
            ) from None
        # The token is in the path, since a cookie would go to every other port of this machine.
        self.root = f"/{secrets.token_urlsafe(24)}/"
        self.url = f"http://127.0.0.1:{self.server_port}{self.root}"
        self._follower = follower
        self._lock = threading.Lock()

    def page(self) -> str:
        with self._lock:
            return render_page(self._follower.latest(), is_served=True)

    def part(self, key: Key) -> Any:
        """Return a part of the report as JSON data, or None if the key names none."""
        with self._lock:
            if key == ["status"]:
                version = self._follower.latest().version
                return {"version": version, "problem": self._follower.problem}
            contents = self._follower.contents
            return render_sections(contents) if key == ["sections"] else contents.part(key)


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, "Open the report at 127.0.0.1 or localhost.")
        elif not hmac.compare_digest(path.encode(), self.server.root.encode()):
            self._send(HTTPStatus.FORBIDDEN, "Open the whole URL that `tandem report` has printed.")
        elif not (keys := parse_qs(query).get("part")):
            self._send(HTTPStatus.OK, self.server.page(), "text/html")
        else:
            self._send_part(keys[0])

    def log_message(self, format: str, *arguments: Any) -> None:
        """Log no requests: the page asks every few seconds, and each holds the token."""

    def _send_part(self, key_text: str) -> None:
        try:
            text = as_json(self.server.part(json.loads(key_text)))
        except json.JSONDecodeError:
            self._send(HTTPStatus.BAD_REQUEST, "The key of a part must be JSON.")
        except UserError as error:
            self._send(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        else:
            self._send(HTTPStatus.OK, text, "application/json")

    def _send(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode(errors="backslashreplace")
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        with suppress(ConnectionError, TimeoutError):  # The reader has closed the page.
            self.send_response(status)
            for name, value in (HEADERS | own).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
