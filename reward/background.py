"""Score on a thread, so that rewards are computed while the engines go on generating."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

from reward.function import Fields, Sample

Result = Fields | str
"""The fields of a reward call, or a message that says why it failed."""
Score = Callable[[list[Sample], Callable[[], None], Callable[[int, Result], None], float], list[Result]]


class BackgroundScoring:
    """A queue of samples in front of a pool's `score`.

    Its one thread lives until `close`, since the processes that a thread has started die with that thread.
    """

    def __init__(self, score: Score) -> None:
        self._score = score
        self._thread = ThreadPoolExecutor(1, "scoring")
        self._lock = threading.Lock()
        self._waiting: list[tuple[Sample, Future[Result]]] = []
        self._is_closed = False

    def submit(self, samples: list[Sample]) -> list[Future[Result]]:
        """Score the samples soon, together with any others that are waiting by then."""
        calls = [(sample, Future[Result]()) for sample in samples]
        with self._lock:
            self._waiting += calls
        self._thread.submit(self._run_waiting)
        return [future for _, future in calls]

    def submit_batch(self, samples: list[Sample], tolerated: float) -> list[Future[Result]]:
        """Score the samples as one batch, which is given up once more than `tolerated` are sure to time out."""
        calls = [(sample, Future[Result]()) for sample in samples]
        self._thread.submit(self._run, calls, tolerated)
        return [future for _, future in calls]

    def close(self) -> None:
        """Abandon all calls, and end the thread."""
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)

    def _run_waiting(self) -> None:
        with self._lock:
            calls, self._waiting = self._waiting, []
        self._run(calls, tolerated=len(calls))

    def _run(self, calls: list[tuple[Sample, Future[Result]]], tolerated: float) -> None:
        if not calls:
            return
        samples, futures = [sample for sample, _ in calls], [future for _, future in calls]
        try:
            self._score(samples, self._require_open, lambda row, result: futures[row].set_result(result), tolerated)
        except Exception as error:
            for future in futures:
                if not future.done():
                    future.set_exception(error)

    def _require_open(self) -> None:
        if self._is_closed:
            raise CancelledError
