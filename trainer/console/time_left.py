"""Estimate how long a run will still take."""

import time
from collections import deque

RECENT_STEPS = 100


class TimeLeft:
    """An estimate from the wall time of the recent steps, with their validations and saves."""

    def __init__(self, fraction_done: float) -> None:
        self._marks = deque([(time.monotonic(), fraction_done)], maxlen=RECENT_STEPS + 1)
        self._steps = 0

    def after_step(self, fraction_done: float) -> float | None:
        """Return the seconds left, or None if the run has ended or has made no progress."""
        self._steps += 1
        if self._steps == 2:  # The first step also compiles and warms up.
            self._marks.popleft()
        now = time.monotonic()
        self._marks.append((now, fraction_done))
        start, done_at_start = self._marks[0]
        if not done_at_start < fraction_done < 1:
            return None
        return (now - start) * (1 - fraction_done) / (fraction_done - done_at_start)
