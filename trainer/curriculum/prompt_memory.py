"""What a run remembers of each training row's scores, in ten bytes a row."""

import math
from typing import NamedTuple

import numpy as np

from rollout.batch import Array

ROW = np.dtype(
    [("step", np.uint32), ("score", np.float16), ("alike", np.float16), ("unsolved", np.int16)]
)
"""The step of the last group, or 0; its mean score; how many responses in a row have scored that;
and how many have been scored, or -1 once one has scored above 0."""
LARGEST = 30000


class Recollection(NamedTuple):
    """A row's past results, as much as they still count."""

    score: float
    alike: float
    """The number of responses in a row that had this score. It is 0 after a group with signal."""
    had_signal: bool


class PromptMemory:
    """The last results of each row.

    They count half as much after each `half_life` steps, since the policy moves.
    """

    def __init__(self, rows: Array, half_life: float) -> None:
        self.rows = rows
        self._half_life = half_life

    def recall(self, row: int, step: int) -> Recollection | None:
        """Return None for a row that has had no group yet."""
        seen_at, score, alike, _ = self.rows[row].tolist()
        weight = 0.5 ** ((step - seen_at) / self._half_life)
        return Recollection(score, alike * weight, had_signal=not alike) if seen_at else None

    def alike_before(self, row: int, step: int, score: float) -> float:
        """Return how many earlier responses, by their weight, continue a run of this score."""
        past = self.recall(row, step)
        if past and math.isclose(past.score, score, rel_tol=1e-3, abs_tol=1e-6):
            return past.alike
        return 0

    def record(self, row: int, step: int, scores: Array) -> None:
        """Remember a group's scores, of which there is at least one."""
        score = float(scores.mean())
        unsolved = int(self.rows[row]["unsolved"])
        alike = 0 if np.ptp(scores) else len(scores) + self.alike_before(row, step, score)
        unsolved = -1 if unsolved < 0 or scores.max() > 0 else unsolved + len(scores)
        self.rows[row] = (step, *np.clip([score, alike, unsolved], -LARGEST, LARGEST))
