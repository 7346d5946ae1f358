"""Score samples in processes, where a call that hangs, raises or crashes fails only its own sample.

One thread does all the talking to them, so rewards are computed while the engines generate. It
lives until the client is closed, since the processes that it starts end with it. Other threads only
append to the inbox, which needs no lock, and wait for futures. Every future that it takes from the
inbox is resolved.
"""

import math
import random
import time
from collections import deque
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import wait
from typing import NamedTuple

from config.errors import UserError
from config.failures import Failure
from config.schema import RewardConfig
from reward.function import KEY, NOT_APPLICABLE, Result, Sample
from reward.process import timed_out
from tandem_internal.child import Child
from tandem_internal.machine import usable_cores
from tandem_internal.pool import Pool

POLL_S = 0.1
ASYNC_GRACE_S = 1.0
"""An async function is cancelled inside its process, which is killed only if that fails."""
DYING_S = 0.2
"""How long a process that is already dying gets to report its own status."""
CHANCE_OF_FALSE_ALARM = 1e-5
GIVEN_UP = Failure(
    "The batch was given up before this call had ended, since others kept timing out.",
    "infrastructure",
)
Request = tuple[Sample, Future[Result]]


class _Call(NamedTuple):
    """One call of the reward function."""

    requests: list[Request]
    is_isolated: bool = False
    """Whether it was in flight when a process died. It runs alone, so another death is its own."""


class _Submission(NamedTuple):
    calls: list[_Call]
    is_batch: bool


class _Process(Child):
    """One scoring process, with the calls that are in flight there."""

    def __init__(self, config: RewardConfig) -> None:
        # With the timeout, a process that has stopped reading cannot block the driver.
        super().__init__("reward.process", is_trusted=True, timeout_s=max(1, config.timeout_s))
        self.channel.send(config)
        self.is_ready = self.is_retired = False
        self.calls: dict[int, _Call] = {}
        self.deadline = time.monotonic() + config.startup_timeout_s

    def retire(self) -> list[_Call]:
        """Take it out of service, and return the calls that it will now never answer."""
        self.is_retired = True
        unanswered = list(self.calls.values())
        self.calls.clear()
        return unanswered

    def close(self) -> str:
        return self.kill(DYING_S if self.channel.has_message(0) else 0)


class RewardClient(AbstractContextManager["RewardClient"]):
    """The processes that run the reward function. For a run without rewards it is `idle`."""

    def __init__(self, config: RewardConfig, idle: bool = False) -> None:
        self._config = config
        self._size = 0 if idle else config.num_workers or min(usable_cores(), 8)
        self._pool = Pool(lambda: _Process(config), self._size)
        self._pool.in_service()  # They import the function while the driver does other things.
        self._thread = ThreadPoolExecutor(1, "scoring")
        self._inbox: deque[_Submission] = deque()
        self._queue: deque[_Call] = deque()
        self._timeouts_in_a_row = 0
        self.is_loaded = self._is_async = self._is_closed = False
        self.takes_batches = False
        """Whether the function scores many samples in one call, once it is loaded."""
        self.arguments: set[str] = set()
        """The arguments that the function takes, once it is loaded."""
        self.splits = 0
        """How many calls on several samples have failed, and were repeated sample by sample."""

    def __exit__(self, *error: object) -> None:
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)  # Only then may this thread use the pool.
        self._pool.close()

    def wait_until_ready(self) -> None:
        """Wait until every process has loaded the function, or raise a `UserError`."""
        if not self.is_loaded:
            self._thread.submit(self._load).result()

    def submit(self, samples: list[Sample], is_batch: bool = False) -> list[Future[Result]]:
        """Score the samples as soon as a process is free: beside any others, unless `is_batch`.

        Each future gets the fields of a sample, or the cause of its failure. After a long streak of
        timeouts, the rest get `GIVEN_UP`.
        """
        self.wait_until_ready()
        requests = [(sample, Future[Result]()) for sample in samples]
        groups = [requests] if self.takes_batches else [[request] for request in requests]
        self._inbox.append(_Submission([_Call(group) for group in groups if group], is_batch))
        self._thread.submit(self._score_next)
        return [future for _, future in requests]

    def score(self, samples: list[Sample]) -> list[Result]:
        return [future.result() for future in self.submit(samples, is_batch=True)]

    def _load(self) -> None:
        while not all(process.is_ready for process in self._pool.in_service()):
            self._poll()
        self.is_loaded = True

    def _score_next(self) -> None:
        if not self._inbox:  # It was scored beside an earlier submission.
            return
        calls, is_batch = self._inbox.popleft()
        self._queue.extend(calls)
        self._timeouts_in_a_row = 0
        try:
            while (self._queue or self._calls_in_flight()) and not self._is_hopeless():
                while not is_batch and self._inbox and not self._inbox[0].is_batch:
                    self._queue.extend(self._inbox.popleft().calls)
                self._send_calls()
                self._poll()
        except Exception as error:
            for future in self._abandon():
                future.set_exception(error)
        for future in self._abandon():
            future.set_result(GIVEN_UP)

    def _abandon(self) -> list[Future[Result]]:
        """Drop all calls, with the processes that work on them, and return their futures."""
        calls = list(self._queue)
        self._queue.clear()
        for process in self._pool.members:
            if process.calls:
                calls += process.retire()
        self._pool.close_retired()
        return [future for call in calls for _, future in call.requests]

    def _calls_in_flight(self) -> int:
        return sum(len(process.calls) for process in self._pool.members)

    @property
    def _concurrency(self) -> int:
        return self._config.max_concurrent if self._is_async else self._size

    def _is_hopeless(self) -> bool:
        """Return whether waiting for further timeouts is of no use."""
        ratio = self._config.max_failure_ratio
        if not self._timeouts_in_a_row or ratio == 1:
            return False
        # The calls in flight may all be slow ones. After them, so long a streak is no chance at a
        # tolerated ratio.
        unlikely_streak = math.log(CHANCE_OF_FALSE_ALARM, ratio) if ratio else 0
        return self._timeouts_in_a_row > self._concurrency + unlikely_streak

    def _send_calls(self) -> None:
        """Send queued calls to the least busy processes, up to the limit on concurrent calls."""
        processes = self._pool.in_service()
        for _ in range(min(len(self._queue), self._concurrency - self._calls_in_flight())):
            free = [process for process in processes if self._can_take(process, self._queue[0])]
            if not free:
                return
            process = min(free, key=lambda process: len(process.calls))
            call = self._queue.popleft()
            process.calls[id(call)] = call
            self._extend_deadline(process)
            samples = [
                {name: sample[name] for name in self.arguments} for sample, _ in call.requests
            ]
            with suppress(OSError):  # The next poll finds the process dead or late.
                process.channel.send((id(call), samples))

    def _can_take(self, process: _Process, call: _Call) -> bool:
        if not process.calls:
            return process.is_ready
        return self._is_async and not any(
            one.is_isolated for one in (call, *process.calls.values())
        )

    def _extend_deadline(self, process: _Process) -> None:
        allowed = self._config.timeout_s + (ASYNC_GRACE_S if self._is_async else 0)
        process.deadline = time.monotonic() + allowed if process.calls else math.inf

    def _poll(self) -> None:
        """Wait briefly for results, and replace the processes that have died or are late."""
        if self._is_closed:
            raise CancelledError
        processes = list(self._pool.members)
        left_s = min(process.deadline for process in processes) - time.monotonic()
        readable = wait([one.channel.socket for one in processes], max(0, min(POLL_S, left_s)))
        for process in processes:
            if process.channel.socket in readable:
                self._receive(process)
            elif time.monotonic() > process.deadline:
                self._replace(process, is_late=True)

    def _receive(self, process: _Process) -> None:
        try:
            message = process.channel.receive()
        except OSError:
            self._replace(process, is_late=False)
            return
        if process.is_ready:
            call_id, sent = message
            results = [Failure(*one) if isinstance(one, tuple) else one for one in sent]
            self._record(process.calls.pop(call_id), results)
        elif isinstance(message, str):
            raise UserError(message)
        else:
            self._is_async, self.takes_batches, self.arguments = message
            process.is_ready = True
        self._extend_deadline(process)

    def _record(self, call: _Call, results: list[Result]) -> None:
        # One response can make a batch function raise, and must not take the others with it.
        if len(results) > 1 and all(map(_may_be_caused_by_one_response, results)):
            self._split(call, is_isolated=False)
            return
        for (_, future), result in zip(call.requests, results, strict=True):
            is_timeout = result == timed_out(self._config.timeout_s)
            self._timeouts_in_a_row = self._timeouts_in_a_row + 1 if is_timeout else 0
            # Neighbouring samples share a prompt, and may be slow together.
            if self._timeouts_in_a_row == 1:
                self._queue = deque(random.Random(0).sample(list(self._queue), len(self._queue)))
            future.set_result(result)

    def _split(self, call: _Call, is_isolated: bool) -> None:
        if len(call.requests) > 1:
            self.splits += 1
        self._queue.extend(_Call([request], is_isolated) for request in call.requests)

    def _replace(self, process: _Process, is_late: bool) -> None:
        """Restart a process. Its samples are retried in isolation, unless it had only one."""
        ending = process.close()
        calls = process.retire()
        if not process.is_ready:
            path = self._config.custom_reward_function.path
            subject = f"{KEY}.path: importing {path}" if path else "Loading the rewards"
            end = (
                "outlasted reward.startup_timeout_s"
                if is_late
                else f"ended its process with {ending}"
            )
            raise UserError(f"{subject} {end}.")
        if sum(len(call.requests) for call in calls) == 1:
            crash = Failure(f"The reward function crashed its process: {ending}.")
            self._record(calls.pop(), [timed_out(self._config.timeout_s) if is_late else crash])
        for call in calls:
            self._split(call, is_isolated=True)
        self._pool.in_service()


def _may_be_caused_by_one_response(result: Result) -> bool:
    return (
        isinstance(result, Failure) and result.kind != "infrastructure" and result != NOT_APPLICABLE
    )
