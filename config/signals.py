"""A scheduler signals every process of a job. Only the driver may react, since it needs the others to save."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Processes that are started meanwhile never see these signals, whatever handlers they install."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
