"""Score on a thread, so that rewards are computed while the engines go on generating."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

from reward.function import Result, Sample

Call = tuple[Sample, Future[Result]]
Score = Callable[
    [list[Sample], Callable[[], list[Sample]], Callable[[int, Result], None]], list[Result]
]
# A call of `score` keeps its samples until it returns, so one that is always given more must end
# some time.
MOST_SAMPLES_IN_ONE_CALL = 4096


class BackgroundScoring:
    """A queue of samples in front of a pool's `score`.

    Its one thread lives until `close`, since the processes that a thread has started die with that
    thread.
    """

    def __init__(self, score: Score) -> None:
        self._score = score
        self._thread = ThreadPoolExecutor(1, "scoring")
        self._lock = threading.Lock()
        self._waiting: list[Call] = []
        self._batches_waiting = 0
        self._is_closed = False

    def submit(self, samples: list[Sample]) -> list[Future[Result]]:
        """Score the samples as soon as a process is free, beside any that are being scored."""
        calls = [(sample, Future[Result]()) for sample in samples]
        with self._lock:
            self._waiting += calls
        self._thread.submit(self._run_waiting)
        return [future for _, future in calls]

    def submit_batch(self, samples: list[Sample]) -> list[Future[Result]]:
        """Score the samples apart from any others, so that a batch function gets them in one
        call."""
        calls = [(sample, Future[Result]()) for sample in samples]
        with self._lock:
            self._batches_waiting += 1
        self._thread.submit(self._run_batch, calls)
        return [future for _, future in calls]

    def close(self) -> None:
        """Abandon all calls, and end the thread."""
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)

    def _run_batch(self, calls: list[Call]) -> None:
        with self._lock:
            self._batches_waiting -= 1
        self._run(calls, list)

    def _run_waiting(self) -> None:
        calls = self._take_waiting()

        def more() -> list[Call]:
            return (
                []
                if self._batches_waiting or len(calls) >= MOST_SAMPLES_IN_ONE_CALL
                else self._take_waiting()
            )

        self._run(calls, more)

    def _take_waiting(self) -> list[Call]:
        with self._lock:
            calls, self._waiting = self._waiting, []
        return calls

    def _run(self, calls: list[Call], more: Callable[[], list[Call]]) -> None:
        """Score the calls' samples. Those that `more` gives meanwhile are added to `calls`."""

        def more_samples() -> list[Sample]:
            if self._is_closed:
                raise CancelledError
            calls.extend(added := more())
            return [sample for sample, _ in added]

        def resolve(row: int, result: Result) -> None:
            calls[row][1].set_result(result)

        try:
            if calls:
                self._score([sample for sample, _ in calls], more_samples, resolve)
        except Exception as error:
            for _, future in calls:
                if not future.done():
                    future.set_exception(error)
