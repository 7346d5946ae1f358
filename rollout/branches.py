"""Read an agent's row as a tree: each token follows the one before, unless a branch begins."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Branch(NamedTuple):
    """Consecutive tokens of a row, together with the context that the model saw before them."""

    sees_prompt: bool
    inherited: NDArray[Any]
    """The indices in the row of the earlier tokens that it sees."""
    start: int
    end: int

    @property
    def indices(self) -> NDArray[Any]:
        """The indices in the row of its context and of its own tokens."""
        return np.concatenate([self.inherited, np.arange(self.start, self.end)])


NOTHING = np.arange(0)


def branches_of(restarts: NDArray[Any], forks: NDArray[Any]) -> list[Branch]:
    """Return the branches of one row, given its parts of `Batch.restarts` and `Batch.forks`."""
    starts = sorted({0, *np.flatnonzero(restarts | (forks > 0)).tolist()})
    branches: list[Branch] = []
    for start, end in itertools.pairwise([*starts, len(restarts)]):
        if start < end and restarts[start]:
            branches.append(Branch(False, NOTHING, start, end))
        elif not start or (previous := start - 1 - forks[start]) < 0:
            branches.append(Branch(True, NOTHING, start, end))
        else:
            parent = next(branch for branch in branches if previous < branch.end)
            inherited = parent._replace(end=previous + 1).indices
            branches.append(Branch(parent.sees_prompt, inherited, start, end))
    return branches
