"""Who can reach the server: its socket, its key, and the links that stand in for the key."""

import errno
import hmac
import ipaddress
import os
import secrets
import socket
import time
from pathlib import Path

from config.errors import UserError
from config.log import log
from config.schema.serve import ServeConfig
from config.secrets import remember
from trainer.storage.atomic import replacing, sync

KEY_VARIABLE = "TINKER_API_KEY"
KEY_FILE = "api_key"
KEY_PREFIX = "tml-"
"""The SDK sends no key that begins otherwise."""
SHORTEST_PUBLIC_KEY = 20
# One client opens a connection for each sample that it waits for.
BACKLOG = 4096


def listen(config: ServeConfig) -> socket.socket:
    """Take the port. Clients that come before the model has loaded wait on it."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {config.port} is in use. Set another serve.port, or 0 for a free one."
            ) from None
        raise UserError(
            f"The server cannot listen on {config.host!r}, port {config.port}: {error.strerror}. "
            "Set serve.host to an address of this machine, and serve.port to 1024 or more."
        ) from None


def is_private(listener: socket.socket) -> bool:
    """Return whether only this machine can connect."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Key:
    """The secret that every request must bring."""

    def __init__(self, folder: Path, is_private: bool) -> None:
        given = os.environ.get(KEY_VARIABLE)
        self.file = None if given else folder / KEY_FILE
        text = given or _stored_key(folder / KEY_FILE)
        remember(text)
        source = self.file or KEY_VARIABLE
        cure = f"{'Delete' if self.file else 'Unset'} it, and the server makes a key."
        if not (text.startswith(KEY_PREFIX) and text.isascii() and text.isprintable()):
            raise UserError(f"{source} must be plain text that starts with {KEY_PREFIX}. {cure}")
        if not is_private and len(text) < SHORTEST_PUBLIC_KEY:
            raise UserError(
                f"{source} has fewer than {SHORTEST_PUBLIC_KEY} characters, and other machines "
                f"can reach this server. {cure}"
            )
        self._text = text
        # A link must not help to guess a weak key, so it is signed with a secret of its own.
        self._link_secret = secrets.token_bytes()

    def matches(self, given: str) -> bool:
        return _is_equal(given, self._text)

    def signature(self, path: str, expires: int) -> str:
        """Return what lets anyone download `path` until the time `expires`."""
        return hmac.new(self._link_secret, ascii((path, expires)).encode(), "sha256").hexdigest()

    def has_signed(self, path: str, expires: int, signature: str) -> bool:
        return _is_equal(signature, self.signature(path, expires)) and time.time() < expires


def _is_equal(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _stored_key(file: Path) -> str:
    if file.exists() and file.stat().st_mode & 0o077:
        log.warning("warning: Others could read %s, so it now holds a new key.", file)
        file.unlink()
    if not file.exists():
        with replacing(file) as partial:
            partial.touch(mode=0o600, exist_ok=False)
            partial.write_text(KEY_PREFIX + secrets.token_hex(24))
            sync(partial)
    return file.read_text(errors="replace").strip()
