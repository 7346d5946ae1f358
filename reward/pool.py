"""A pool of scoring processes, in which a call that hangs, raises or crashes fails only its own
sample."""

import math
import random
import socket
import struct
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

from config.errors import UserError
from config.failures import Failure
from config.schema import RewardConfig
from reward.background import BackgroundScoring
from reward.function import KEY, NOT_APPLICABLE, Result, Sample
from reward.process import timed_out
from tandem_internal.machine import usable_cores
from tandem_internal.spawn import kill, spawn

POLL_S = 0.1
# An async function is cancelled inside its process, which is killed only if that fails.
ASYNC_GRACE_S = 1.0
CHANCE_OF_FALSE_ALARM = 1e-5
GIVEN_UP = Failure(
    "The batch was given up before this call had ended, since others kept timing out.",
    "infrastructure",
)


def _ignore(*_: object) -> None:
    """Do nothing, for a caller that wants no report."""


def _may_be_caused_by_one_response(result: Result) -> bool:
    return (
        isinstance(result, Failure) and result.kind != "infrastructure" and result != NOT_APPLICABLE
    )


@dataclass
class _Call:
    """One call of the reward function, on these rows of the batch."""

    rows: range
    is_isolated: bool = False
    """Set once the call was in flight when a process died. It then runs alone, so another death
    identifies it."""


class _Process:
    """The driver's handle on one scoring process, with the calls that are in flight there."""

    def __init__(self, config: RewardConfig) -> None:
        self._popen, parent_end = spawn("reward.process")
        # A process that has stopped reading must not block the driver.
        parent_end.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", math.ceil(config.timeout_s), 0)
        )
        self.connection = Connection(parent_end.detach())
        self.connection.send(config)
        self.ready = False
        self.calls: dict[int, _Call] = {}
        self.deadline = time.monotonic() + config.startup_timeout_s

    def kill(self) -> str:
        """Kill the process with all that it started, and return how it ended."""
        # A process that is already dying should report its own status.
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(0.2 if self.connection.poll() else 0)
        self.connection.close()
        return kill(self._popen)


class RewardPool(AbstractContextManager["RewardPool"]):
    """The processes that run the reward function.

    An `idle` pool, for a run without rewards, starts none.
    """

    def __init__(self, config: RewardConfig, idle: bool = False) -> None:
        self._config = config
        count = config.num_workers or min(usable_cores(), 8)
        self._processes = [] if idle else [_Process(config) for _ in range(count)]
        self.background = BackgroundScoring(self.score)
        """Once this has been given samples, no other thread may call `score`."""
        self.is_loaded = self._is_async = False
        self.takes_batches = False
        """Whether the function scores many samples in one call, once it is loaded."""
        self.splits = 0
        """How many calls on several samples have failed, and were repeated for each sample by
        itself."""
        self.arguments: set[str] = set()
        """The arguments that the reward function takes, once it is loaded."""
        self._queue: deque[_Call] = deque()
        self._timeouts = self._timeouts_in_a_row = 0
        self._on_result: Callable[[int, Result], None] = _ignore
        self._results: dict[int, Result] = {}

    def __exit__(self, *error: object) -> None:
        self.background.close()
        for process in self._processes:
            process.kill()

    def wait_until_ready(self) -> None:
        """Wait until every process has loaded the reward function, and raise a UserError if one
        cannot."""
        while not all(process.ready for process in self._processes):
            self._poll()
        self.is_loaded = True

    def score(
        self,
        samples: list[Sample],
        more: Callable[[], list[Sample]] = list,
        on_result: Callable[[int, Result], None] = _ignore,
    ) -> list[Result]:
        """Return the fields of each sample, or a message that says why it failed.

        `more` is called now and then. It returns further samples, or ends the wait by raising.
        `on_result` gets each row's result at once. After a long streak of time-outs, the rest get
        `GIVEN_UP`.
        """
        for index, process in enumerate(self._processes):
            # They belong to an abandoned batch, and their results must not count for this one.
            if process.calls:
                process.kill()
                self._processes[index] = _Process(self._config)
        if not self.is_loaded:
            self.wait_until_ready()
        samples = list(samples)
        size = max(1, len(samples)) if self.takes_batches else 1
        self._queue = deque(
            _Call(range(start, start + size)) for start in range(0, len(samples), size)
        )
        self._results, self._on_result = {}, on_result
        self._timeouts = self._timeouts_in_a_row = 0
        while len(self._results) < len(samples) and not self._is_hopeless():
            for sample in more():
                self._queue.append(_Call(range(len(samples), len(samples) + 1)))
                samples.append(sample)
            self._dispatch(samples)
            self._poll()
        for row in range(len(samples)):
            if row not in self._results:
                on_result(row, GIVEN_UP)
        return [self._results.get(row, GIVEN_UP) for row in range(len(samples))]

    @property
    def _concurrency(self) -> int:
        return self._config.max_concurrent if self._is_async else len(self._processes)

    def _is_hopeless(self) -> bool:
        """Return whether waiting for further time-outs is of no use."""
        ratio = self._config.max_failure_ratio
        if not self._timeouts or ratio == 1:
            return False
        # The calls in flight may all be slow ones. After them, so long a streak is no chance at a
        # tolerated ratio.
        streak = self._concurrency + (math.log(CHANCE_OF_FALSE_ALARM, ratio) if ratio else 0)
        return self._timeouts_in_a_row > streak

    def _record_call(self, rows: range, results: list[Result]) -> None:
        # One response can make a batch function raise, and must not take the others with it.
        is_shared_failure = len(rows) > 1 and all(map(_may_be_caused_by_one_response, results))
        if is_shared_failure:
            self._split(rows, is_isolated=False)
            return
        for row, result in zip(rows, results, strict=True):
            self._record(row, result)

    def _split(self, rows: range, is_isolated: bool) -> None:
        self.splits += 1
        self._queue.extend(_Call(range(row, row + 1), is_isolated) for row in rows)

    def _record(self, row: int, result: Result) -> None:
        self._results[row] = result
        is_timeout = result == timed_out(self._config.timeout_s)
        # Neighbouring rows share a prompt, and may be slow together.
        if is_timeout and not self._timeouts:
            self._queue = deque(random.Random(0).sample(list(self._queue), len(self._queue)))
        self._timeouts += is_timeout
        self._timeouts_in_a_row = self._timeouts_in_a_row + 1 if is_timeout else 0
        self._on_result(row, result)

    def _dispatch(self, samples: list[Sample]) -> None:
        """Send queued calls to the least busy processes, up to the limit on concurrent calls."""
        while (
            self._queue
            and sum(len(process.calls) for process in self._processes) < self._concurrency
        ):
            call = self._queue[0]
            may_overlap = self._is_async and not call.is_isolated
            free = [
                process
                for process in self._processes
                if process.ready
                and all(may_overlap and not other.is_isolated for other in process.calls.values())
            ]
            if not free:
                return
            process = min(free, key=lambda process: len(process.calls))
            process.calls[call.rows.start] = self._queue.popleft()
            self._extend_deadline(process)
            arguments = [{name: samples[row][name] for name in self.arguments} for row in call.rows]
            with suppress(OSError):  # The next poll finds the process dead or late.
                process.connection.send((call.rows.start, arguments))

    def _extend_deadline(self, process: _Process) -> None:
        allowed = self._config.timeout_s + (ASYNC_GRACE_S if self._is_async else 0)
        process.deadline = time.monotonic() + allowed if process.calls else math.inf

    def _poll(self) -> None:
        """Wait briefly for results, and replace the processes that have died or missed their
        deadline."""
        timeout = min(POLL_S, *(process.deadline - time.monotonic() for process in self._processes))
        readable = wait([process.connection for process in self._processes], max(timeout, 0))
        for process in list(self._processes):
            if process.connection in readable:
                self._receive(process)
            elif time.monotonic() > process.deadline:
                self._replace(process, is_late=True)

    def _receive(self, process: _Process) -> None:
        try:
            message = process.connection.recv()
        except (EOFError, OSError):
            self._replace(process, is_late=False)
            return
        if process.ready:
            call_id, results = message
            rows = process.calls.pop(call_id).rows
            self._record_call(
                rows, [Failure(*one) if isinstance(one, tuple) else one for one in results]
            )
        elif isinstance(message, str):
            raise UserError(message)
        else:
            self._is_async, self.takes_batches, self.arguments = message
            process.ready = True
        self._extend_deadline(process)

    def _replace(self, process: _Process, is_late: bool) -> None:
        """Restart a process.

        Its calls are retried in isolation, unless a single sample must be the cause.
        """
        self._processes.remove(process)
        exit_reason = process.kill()
        if not process.ready:
            problem = (
                "outlasted reward.startup_timeout_s"
                if is_late
                else f"ended its process with {exit_reason}"
            )
            path = self._config.custom_reward_function.path
            raise UserError(
                f"{KEY}.path: importing {path} {problem}."
                if path
                else f"Loading the rewards {problem}."
            )
        self._processes.append(_Process(self._config))
        crash = Failure(f"The reward function crashed its process: {exit_reason}.")
        cause = timed_out(self._config.timeout_s) if is_late else crash
        for call in process.calls.values():
            if len(call.rows) > 1:
                self._split(call.rows, is_isolated=True)
            elif len(process.calls) > 1:
                self._queue.append(_Call(call.rows, is_isolated=True))
            else:
                self._record(call.rows.start, cause)
