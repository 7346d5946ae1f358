"""Hide secrets in all that a process and its children print, by passing it through a filter.

The filter is a process. A thread would stop while native code holds the interpreter's lock, and die
in a crash, whose last lines matter most. The filter imports only the standard library, and ends
when the last writer has.
"""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from config.secrets import redacted, remember, remembered
from tandem_internal.channel import Channel
from tandem_internal.child import Child

STDOUT, STDERR = 1, 2
# A secret may arrive in pieces, so an unfinished line is held back, up to these limits.
HOLD_S, HELD_BYTES = 0.5, 2**20


def filter_into(destination: int, descriptors: Sequence[int]) -> socket.socket:
    """Send what is written to `descriptors` through a new filter, and return its control socket."""
    # It has no keeper, since it must outlive this process.
    child = Child(__name__, is_kept=False, flags=["-S"], stdin=subprocess.PIPE, stdout=destination)
    starter = child.process
    assert starter.stdin
    with starter.stdin:
        child.channel.send(remembered())
        if status := starter.wait():
            raise OSError(
                f"The process that hides secrets in the output ended with the status {status}."
            )
        for descriptor in descriptors:
            os.dup2(starter.stdin.fileno(), descriptor)
    return child.channel.socket


@contextmanager
def filtered_output() -> Iterator[None]:
    """Filter standard output and error for a block. Bars and debuggers need a terminal as it is."""
    streams: dict[tuple[int, int], list[int]] = {}
    for descriptor in (STDOUT, STDERR):
        with suppress(OSError):  # It may be closed.
            status = os.fstat(descriptor)
            if not os.isatty(descriptor):
                # Streams that lead to the same file share a filter, which keeps their lines in
                # order.
                streams.setdefault((status.st_dev, status.st_ino), []).append(descriptor)
    with ExitStack() as filters:
        for descriptors in streams.values():
            filters.enter_context(_filtered(descriptors))
        yield


@contextmanager
def _filtered(descriptors: list[int]) -> Iterator[None]:
    original = os.dup(descriptors[0])
    with filter_into(original, descriptors) as control:
        try:
            yield
        finally:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError, ValueError):
                    stream.flush()
            for descriptor in descriptors:
                os.dup2(original, descriptor)
            os.close(original)
            # A child may hold the pipe for longer, so the filter is asked to catch up, and not
            # waited for.
            with suppress(OSError):
                control.shutdown(socket.SHUT_WR)
                control.recv(1)


def serve(channel: Channel) -> None:
    """Copy standard input to standard output, without secrets.

    It closes the socket once it has caught up.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # A run that is told to stop still has much to say.
    for secret in channel.receive():
        remember(secret)
    # Ray kills the children of a worker that ends, before they have written its last lines.
    if os.fork():
        os._exit(0)
    # The inherited stream may be another filter's pipe, which must be able to end.
    os.dup2(STDOUT, STDERR)
    descriptor = channel.fileno()
    sources = [0, descriptor]
    held = b""
    while True:
        ready = select.select(sources, [], [], HOLD_S if held else None)[0]
        chunk = os.read(0, HELD_BYTES) if 0 in ready else b""
        held += chunk
        end = _end_of_whole_lines(held) if chunk and descriptor not in ready else len(held)
        _write(held[:end])
        held = held[end:]
        if 0 in ready and not chunk:
            return
        if descriptor in ready:
            sources.remove(descriptor)
            channel.close()


def _end_of_whole_lines(output: bytes) -> int:
    """Return where the last line ends or, in a very long one, the last word."""
    end = max(output.rfind(b"\n"), output.rfind(b"\r")) + 1
    if len(output) - end < HELD_BYTES:
        return end
    return output.rfind(b" ", end) + 1 or len(output)


def _write(output: bytes) -> None:
    text = redacted(output.decode(errors="surrogateescape"))
    rest = memoryview(text.encode(errors="surrogateescape"))
    with suppress(OSError):  # The disk may be full, which must not stop those who print.
        while rest:
            select.select([], [STDOUT], [])  # Whoever opened it may have made it non-blocking.
            rest = rest[os.write(STDOUT, rest) :]
