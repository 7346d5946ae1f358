"""The end of a channel that lies on an event loop."""

import asyncio
import socket

from tandem_internal.channel import HEADER, Sender


class AsyncChannel(Sender):
    """Sending never blocks, and nothing that arrives is unpickled. Await `open` before either."""

    def __init__(self, connection: socket.socket, max_bytes: int) -> None:
        self._socket = connection
        self._max_bytes = max_bytes
        self._writer: asyncio.StreamWriter | None = None

    async def open(self) -> None:
        if not self._writer:
            self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
            self._write = self._writer.write

    async def receive_json_text(self) -> bytes:
        """Return the next message, or nothing at the end. One too long raises a `ValueError`."""
        try:
            [size] = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if size > self._max_bytes:
                raise ValueError(f"more than {self._max_bytes:,} bytes at once")
            return await self._reader.readexactly(size)
        except (EOFError, ConnectionError):
            return b""

    def close(self) -> None:
        """Drop what is unsent, so that the event loop lets go of the socket at once."""
        if self._writer:
            self._writer.transport.abort()
        self._socket.close()
