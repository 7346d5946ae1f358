"""Processes that score. A call that hangs, raises or crashes costs only its own sample."""

import math
import socket
import struct
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Self

from config.errors import UserError
from config.schema import RewardConfig
from config.system.machine import usable_cores
from reward.function import KEY, Fields, Sample
from reward.process import timed_out
from reward.spawn import kill, spawn

POLL_S = 2.0
# An async function is cancelled inside its process, which is killed only if that fails.
ASYNC_GRACE_S = 1.0


@dataclass
class _Call:
    rows: range
    alone: bool = False
    """Set once it was among the calls in flight when a process died, so that the next death has one suspect."""


class _Process:
    def __init__(self, config: RewardConfig) -> None:
        self._popen, ours = spawn("reward.process")
        # A process that has stopped reading must not block the driver.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", math.ceil(config.timeout_s), 0))
        self.connection = Connection(ours.detach())
        function = config.custom_reward_function
        options = {
            "own_arguments": function.reward_kwargs,
            "batch": bool(function.path) and config.reward_manager.name == "batch",
            "bare_is_acc": config.use_reward_loop,
        }
        self.connection.send((function.path, function.name, config.timeout_s, options, vars(config.code_execution)))
        self.ready = False
        self.calls: dict[int, _Call] = {}
        self.deadline = time.monotonic() + config.startup_timeout_s

    def kill(self) -> str:
        """Ends it with whatever it started, and says how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(0.2 if self.connection.poll() else 0)
        self.connection.close()
        return kill(self._popen)


class RewardPool:
    def __init__(self, config: RewardConfig, idle: bool = False) -> None:
        """An `idle` pool, for a run without rewards, starts no process."""
        self._config = config
        self._processes = [_Process(config) for _ in range(0 if idle else config.num_workers or min(usable_cores(), 8))]
        self._is_async = self._is_batch = False
        self._queue: deque[_Call] = deque()
        self._results: dict[int, Fields | str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            process.kill()

    def wait_until_ready(self) -> None:
        """Raises a UserError if the reward function cannot be loaded."""
        while not all(process.ready for process in self._processes):
            self._listen()

    def score(self, samples: list[Sample], meanwhile: Callable[[float], None] = lambda _: None) -> list[Fields | str]:
        """Per sample, its fields or why it failed. `meanwhile` gets the share that is done, every few seconds."""
        for index, process in enumerate(self._processes):
            if process.calls:  # Of a batch that was abandoned. Their answers must not count for this one.
                process.kill()
                self._processes[index] = _Process(self._config)
        self.wait_until_ready()
        size = max(1, len(samples)) if self._is_batch else 1
        self._queue = deque(_Call(range(start, start + size)) for start in range(0, len(samples), size))
        self._results = {}
        checked = time.monotonic()
        while len(self._results) < len(samples):
            self._hand_out(samples)
            self._listen()
            if time.monotonic() > checked + POLL_S:
                meanwhile(len(self._results) / len(samples))
                checked = time.monotonic()
        return [self._results[row] for row in range(len(samples))]

    def _hand_out(self, samples: list[Sample]) -> None:
        limit = self._config.max_concurrent if self._is_async else len(self._processes)
        while self._queue and sum(len(process.calls) for process in self._processes) < limit:
            call = self._queue[0]
            shares = self._is_async and not call.alone
            free = [
                process
                for process in self._processes
                if process.ready and all(shares and not other.alone for other in process.calls.values())
            ]
            if not free:
                return
            process = min(free, key=lambda process: len(process.calls))
            process.calls[call.rows.start] = self._queue.popleft()
            self._extend_deadline(process)
            with suppress(OSError):  # Listening will find it dead or late.
                process.connection.send((call.rows.start, [samples[row] for row in call.rows]))

    def _extend_deadline(self, process: _Process) -> None:
        allowed = self._config.timeout_s + ASYNC_GRACE_S * self._is_async
        process.deadline = time.monotonic() + allowed if process.calls else math.inf

    def _listen(self) -> None:
        timeout = min(POLL_S, *(process.deadline - time.monotonic() for process in self._processes))
        readable = wait([process.connection for process in self._processes], max(timeout, 0))
        for process in list(self._processes):
            if process.connection in readable:
                self._receive(process)
            elif time.monotonic() > process.deadline:
                self._replace(process, late=True)

    def _receive(self, process: _Process) -> None:
        try:
            message = process.connection.recv()
        except (EOFError, OSError):
            self._replace(process, late=False)
            return
        if process.ready:
            number, results = message
            self._results.update(zip(process.calls.pop(number).rows, results, strict=True))
        elif isinstance(message, str):
            raise UserError(message)
        else:
            self._is_async, self._is_batch = message
            process.ready = True
        self._extend_deadline(process)

    def _replace(self, process: _Process, late: bool) -> None:
        self._processes.remove(process)
        ending = process.kill()
        if not process.ready:
            what = "outlasted reward.startup_timeout_s" if late else f"ended its process with {ending}"
            raise UserError(f"{KEY}.path: importing {self._config.custom_reward_function.path} {what}.")
        self._processes.append(_Process(self._config))
        cause = timed_out(self._config.timeout_s) if late else f"The reward function crashed its process: {ending}."
        for call in process.calls.values():
            if len(call.rows) > 1:
                self._queue.extend(_Call(range(row, row + 1), alone=True) for row in call.rows)
            elif len(process.calls) > 1:
                self._queue.append(_Call(call.rows, alone=True))
            else:
                self._results[call.rows.start] = cause
