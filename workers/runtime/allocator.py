"""Tune glibc's allocator for a worker that computes on the CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
# These are glibc's own values, once its thresholds have adapted to large allocations.
DEFAULT_OPTIONS = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Make malloc reuse freed memory within the block, unless the user's variables tune it.

    By default each large tensor is mapped afresh, and faulting its pages in costs more than
    computing it.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_M") for name in os.environ):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for option, value in DEFAULT_OPTIONS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
