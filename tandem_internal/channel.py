"""The messages between a process and its child: each is its length, and then a pickle or JSON.

Unpickling runs code, so a process that a model can control answers in JSON, and its parent's end
does not unpickle.
"""

import json
import pickle
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

HEADER = struct.Struct("!Q")


class Channel:
    """One end of a socket. One thread may send while another receives.

    multiprocessing's `Connection` has no timeout, and takes the GIL again for each part of a large
    message. The engine would wait for that whenever the agent service is busy. Here a blocking end
    moves it in one system call.
    """

    def __init__(self, connection: socket.socket, unpickles: bool = True) -> None:
        connection.set_inheritable(False)
        self.socket = connection
        self.fileno = connection.fileno
        self._write: Callable[[bytes], None] = connection.sendall
        self._writer: Any = None
        self._unpickles = unpickles
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        self._send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def send_json(self, message: object, convert: Callable[[Any], Any] = str) -> None:
        """Send plain values. `convert` turns any other value into one."""
        self._send(json.dumps(message, default=convert).encode())

    def has_message(self, wait_s: float) -> bool:
        """Return whether a message has begun to arrive, or either end has closed."""
        return self.fileno() < 0 or bool(self._poll.poll(1000 * wait_s))

    def receive(self) -> Any:
        """Wait for the next message. Raise a `ConnectionError` if the other end has closed."""
        [size] = HEADER.unpack(self._read(HEADER.size))
        body = self._read(size)
        if self._unpickles and body.startswith(pickle.PROTO):  # No JSON begins with that byte.
            return pickle.loads(body)
        return json.loads(body)

    async def move_to_event_loop(self) -> None:
        """From now on, sending never blocks, and only `next_json` may receive."""
        import asyncio  # The keeper and the output filter need not load it.

        if not self._writer:
            self._reader, self._writer = await asyncio.open_connection(sock=self.socket)
            self._write = self._writer.write

    async def next_json(self, max_bytes: int) -> bytes:
        """Return the next message unparsed, or nothing at the end. Raise if it is too long."""
        with suppress(EOFError, ConnectionError):
            [size] = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if size > max_bytes:
                raise ValueError(f"The process sent more than {max_bytes:,} bytes at once.")
            return await self._reader.readexactly(size)
        return b""

    def close(self) -> None:
        if self._writer:  # The event loop must let go of the descriptor before it can be reused.
            self._writer.transport.abort()
        # Closing alone would go unnoticed while a forked process has the descriptor.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _send(self, body: bytes) -> None:
        self._write(HEADER.pack(len(body)) + body)

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        rest = memoryview(buffer)
        while rest:
            if not (count := self.socket.recv_into(rest, flags=socket.MSG_WAITALL)):
                raise ConnectionResetError("The other end has closed.")
            rest = rest[count:]
        return buffer
