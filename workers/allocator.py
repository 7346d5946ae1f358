"""Tune glibc's allocator for a worker that computes on the CPU."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """By default each large tensor is mapped afresh, and faulting its pages in costs more than computing it."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_M") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
