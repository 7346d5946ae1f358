"""A side channel to workers that are busy: they report that they advance, and can be asked to break off.

It goes through Ray's key-value store, since a worker's own thread must stay the main one.
"""

import json
import logging
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_exists, _internal_kv_get, _internal_kv_put

from single_controller.base.group import Timeout

log = logging.getLogger("tandem")
BEAT_S = 0.5
LOOK_EVERY_S = 10.0
ANNOUNCE_EVERY_S = 30.0
STACK_FRAMES = 12


class Heartbeat(NamedTuple):
    beat: int = 0
    progress: int = 0
    collectives: int = 0
    stack: str = ""
    units_done: int = 0


def send_heartbeats(channel: str, rank: int, worker: Callable[[], Any]) -> None:
    """Runs for ever, on a thread of the worker's process."""
    for beat in range(1, sys.maxsize):
        with suppress(Exception):  # The head may be out of reach for a while.
            frames = list(traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]))
            stack = "\n".join(
                f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}'
                for frame, line in frames[:STACK_FRAMES]
            )
            del frames  # They would keep their tensors alive.
            progress, units = (getattr(worker(), name, 0) for name in ("progress", "units_done"))
            heartbeat = Heartbeat(beat, progress, _collectives(), stack, units)
            _internal_kv_put(f"{channel}/{rank}", json.dumps(heartbeat))
            if _internal_kv_exists(f"{channel}/interrupt"):
                worker().interrupted = True
        time.sleep(BEAT_S)


def _collectives() -> int:
    """How many this rank has started. One that waits for another has started more."""
    with suppress(KeyError, AttributeError, RuntimeError):
        return sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group()
    return 0


class HeartbeatMonitor:
    """The driver's end."""

    def __init__(self, ranks: int) -> None:
        self.channel = f"tandem/{uuid.uuid4().hex}"
        self.timeout = Timeout()
        self.heartbeats = [Heartbeat()] * ranks
        self.begin()

    def begin(self) -> None:
        self._began = self._advanced = self._looked = self._announced = time.monotonic()
        self._heard = [self._began] * len(self.heartbeats)

    def laggards(self, phase: str, waiting: list[int]) -> list[int]:
        """The ranks that hold the call up, once patience has run out."""
        now, timeout = time.monotonic(), self.timeout
        if timeout.announces and now > self._announced + ANNOUNCE_EVERY_S:
            self._announced = now
            log.info("Waiting for rank(s) %s to finish %s: %.0f s so far.", waiting, phase, now - self._began)
        if now < self._looked + min(LOOK_EVERY_S, timeout.seconds / 4):
            return []
        self._looked, before, self.heartbeats = now, self.heartbeats, self.read()
        for rank, (old, new) in enumerate(zip(before, self.heartbeats, strict=True)):
            if new.beat != old.beat:
                self._heard[rank] = now
            if (new.progress, new.collectives) != (old.progress, old.collectives):
                self._advanced = now
        if now - min(self._advanced, *self._heard) < timeout.seconds:
            return []
        fewest = min(self.heartbeats[rank].collectives for rank in waiting)
        return self.silent() or [rank for rank in waiting if self.heartbeats[rank].collectives == fewest]

    def silent(self) -> list[int]:
        """Those that are frozen or cut off, rather than just slow."""
        return [rank for rank, heard in enumerate(self._heard) if heard < self._looked - self.timeout.seconds / 2]

    def read(self) -> list[Heartbeat]:
        stored = (_internal_kv_get(f"{self.channel}/{rank}") for rank in range(len(self.heartbeats)))
        return [Heartbeat(*json.loads(heartbeat or "[]")) for heartbeat in stored]

    def interrupt(self) -> None:
        _internal_kv_put(f"{self.channel}/interrupt", "")

    def close(self) -> None:
        _internal_kv_del(f"{self.channel}/", del_by_prefix=True)
