"""Read the machine's limits, check the network, and change process-wide state for a block."""

import gc
import http.client
import math
import os
import queue
import signal
import ssl
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
"""The signals with which a scheduler asks a run to stop."""


def usable_cores() -> int:
    """Return the number of cores that CPU affinity, Slurm and cgroups leave to this process."""
    limits: list[float] = [
        len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    ]
    if (granted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdigit():
        limits.append(int(granted))
    for folder in _cgroup_folders("cpu"):
        match _numbers(folder / "cpu.max") or _numbers(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        ):
            case [quota, period]:
                limits.append(quota / period)
    return max(1, math.floor(min(limits)))


def usable_memory() -> int:
    """Return the bytes of host memory that this process may use, which a cgroup can limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")
    return min(limits)


def collect_garbage_less_often() -> None:
    """Raise the collector's threshold, whose default adds seconds to importing torch and vLLM."""
    gc.set_threshold(50_000)


@contextmanager
def environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a block, then restore all of them, even those that a library changed."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups (v1 and v2) and their ancestors, as Slurm limits the job's."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / level for level in (cgroup, *cgroup.parents))


def _numbers(*files: Path) -> list[int]:
    """Return the integers in those of the files that exist. `max` and -1 mean no limit."""
    return [
        int(word)
        for file in files
        if file.is_file()
        for word in file.read_text().split()
        if word.isdigit()
    ]


def is_reachable(url: str, timeout_s: float) -> bool:
    """Return whether a server answers at `url` within the timeout, with any HTTP status."""
    answers: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def ask() -> None:
        try:
            urllib.request.urlopen(
                urllib.request.Request(url, method="HEAD"), timeout=timeout_s
            ).close()
            answers.put(True)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # A certificate error also proves that the server answers, and the real client may trust
            # the certificate.
            is_certificate_error = isinstance(getattr(error, "reason", None), ssl.SSLError)
            answers.put(isinstance(error, urllib.error.HTTPError) or is_certificate_error)

    # A DNS lookup ignores the timeout, hence the thread.
    threading.Thread(target=ask, daemon=True).start()
    try:
        return answers.get(timeout=timeout_s)
    except queue.Empty:
        return False


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Keep `STOP_SIGNALS` from the processes started in the block, whatever their handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
