"""Send pickled objects between a worker and its agent service."""

import pickle
import select
import socket
import struct
from contextlib import suppress
from typing import Any

HEADER = struct.Struct("!Q")


class Channel:
    """One end of a socket. One thread may send while another receives.

    multiprocessing's `Connection` has no timeout, and takes the GIL again for each part of a large
    message. The engine would wait for that whenever the service is busy. Here a blocking end moves
    it in one system call.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._poll = connection, select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._socket.sendall(HEADER.pack(len(body)) + body)

    def has_message(self, wait_s: float) -> bool:
        """Return whether a message has begun to arrive, or the other end has closed."""
        return bool(self._poll.poll(1000 * wait_s))

    def receive(self) -> Any:
        """Wait for the next message. Raise a `ConnectionError` if the other end has closed."""
        [size] = HEADER.unpack(self._read(HEADER.size))
        return pickle.loads(self._read(size))

    def close(self) -> None:
        # Closing alone would go unnoticed while a forked process has the descriptor.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        rest = memoryview(buffer)
        while rest:
            if not (count := self._socket.recv_into(rest, flags=socket.MSG_WAITALL)):
                raise ConnectionResetError("The other end has closed.")
            rest = rest[count:]
        return buffer
