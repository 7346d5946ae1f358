"""What this process may use of its machine: a scheduler or a container grants less than the host has."""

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


def usable_cores() -> int:
    limits: list[float] = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    if (granted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdigit():
        limits.append(int(granted))
    for folder in _own_cgroups("cpu"):
        match _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(quota / period)
    return max(1, math.floor(min(limits)))


def usable_memory() -> int:
    """In bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _own_cgroups("memory"):
        limits += _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")
    return min(limits)


def collect_garbage_less_often() -> None:
    """At Python's default pace, the collector adds seconds to importing torch and vLLM."""
    gc.set_threshold(50_000)


@contextmanager
def environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    """Afterwards the whole environment is as it was, also where a library has changed it meanwhile."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _own_cgroups(controller: str) -> Iterator[Path]:
    """In both versions of the hierarchy, with the ancestors: Slurm puts its limits on the job, above the task."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / level for level in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """`max` and -1 stand for no limit, and are left out."""
    return [int(word) for file in files if file.is_file() for word in file.read_text().split() if word.isdigit()]


def is_reachable(url: str, timeout_s: float) -> bool:
    answers: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def ask() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=timeout_s).close()
            answers.put(True)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # A certificate that only the real client trusts is an answer too.
            answers.put(
                isinstance(error, urllib.error.HTTPError) or isinstance(getattr(error, "reason", None), ssl.SSLError)
            )

    threading.Thread(target=ask, daemon=True).start()  # A name lookup heeds no timeout.
    try:
        return answers.get(timeout=timeout_s)
    except queue.Empty:
        return False


STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Processes that are started meanwhile never see these signals, whatever handlers they install."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
