"""A side channel to workers that are busy: they report their progress.

It goes through Ray's key-value store, since a worker's own thread must stay the main one.
"""

import json
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from config.log import log
from single_controller.base.group import Timeout

HEARTBEAT_INTERVAL_S = 0.5
CHECK_INTERVAL_S = 10.0
LOG_INTERVAL_S = 30.0
STACK_FRAMES = 12


class Heartbeat(NamedTuple):
    """A worker's periodic report.

    `beat` shows that it is alive, and `progress` and `collectives` that it advances.
    """

    beat: int = 0
    progress: int = 0
    collectives: int = 0
    stack: str = ""
    units_done: int = 0


def send_heartbeats(channel: str, rank: int, get_worker: Callable[[], Any]) -> None:
    """Publish the worker's heartbeat. This runs for ever, on a thread of its own."""
    for beat in range(1, sys.maxsize):
        with suppress(Exception):  # The head may be out of reach for a while.
            main_thread = threading.main_thread().ident or 0
            frames = list(traceback.walk_stack(sys._current_frames()[main_thread]))
            stack = "\n".join(
                f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}'
                for frame, line in frames[:STACK_FRAMES]
            )
            del frames  # They would keep their tensors alive.
            progress, units = (
                getattr(get_worker(), name, 0) for name in ("progress", "units_done")
            )
            heartbeat = Heartbeat(beat, progress, _count_collectives(), stack, units)
            _internal_kv_put(f"{channel}/{rank}", json.dumps(heartbeat))
        time.sleep(HEARTBEAT_INTERVAL_S)


def _count_collectives() -> int:
    """Return how many collectives this rank has started.

    A rank that waits for another has started more.
    """
    with suppress(KeyError, AttributeError, RuntimeError):
        return sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group()
    return 0


class HeartbeatMonitor:
    """The driver's end of the channel, which tells a slow call from a hung one."""

    def __init__(self, ranks: int) -> None:
        self.channel = f"tandem/{uuid.uuid4().hex}"
        self.timeout = Timeout()
        self.heartbeats = [Heartbeat()] * ranks
        self.start_call()

    def start_call(self) -> None:
        """Restart the clocks, at the start of a call."""
        self._started_at = self._progressed_at = self._checked_at = self._logged_at = (
            time.monotonic()
        )
        self._heard_at = [self._started_at] * len(self.heartbeats)

    def stalled_ranks(self, phase: str, waiting: list[int]) -> list[int]:
        """Return the ranks that hold the call up, but none before the timeout has passed."""
        now, timeout = time.monotonic(), self.timeout
        if timeout.logs_waiting and now > self._logged_at + LOG_INTERVAL_S:
            self._logged_at = now
            log.info(
                "Waiting for rank(s) %s to finish %s: %.0f s so far.",
                waiting,
                phase,
                now - self._started_at,
            )
        if now < self._checked_at + min(CHECK_INTERVAL_S, timeout.seconds / 4):
            return []
        self._checked_at = now
        before, self.heartbeats = self.heartbeats, self.read()
        for rank, (old, new) in enumerate(zip(before, self.heartbeats, strict=True)):
            if new.beat != old.beat:
                self._heard_at[rank] = now
            if (new.progress, new.collectives) != (old.progress, old.collectives):
                self._progressed_at = now
        if now - min(self._progressed_at, *self._heard_at) < timeout.seconds:
            return []
        # The others wait for the rank that has started the fewest collectives.
        fewest = min(self.heartbeats[rank].collectives for rank in waiting)
        return self.silent_ranks() or [
            rank for rank in waiting if self.heartbeats[rank].collectives == fewest
        ]

    def silent_ranks(self) -> list[int]:
        """Return the ranks whose heartbeat has stopped: they are frozen or cut off, not slow."""
        cutoff = self._checked_at - self.timeout.seconds / 2
        return [rank for rank, heard_at in enumerate(self._heard_at) if heard_at < cutoff]

    def read(self) -> list[Heartbeat]:
        """Return the latest heartbeat of each rank."""
        stored = (
            _internal_kv_get(f"{self.channel}/{rank}") for rank in range(len(self.heartbeats))
        )
        return [Heartbeat(*json.loads(heartbeat or "[]")) for heartbeat in stored]

    def close(self) -> None:
        _internal_kv_del(f"{self.channel}/", del_by_prefix=True)
