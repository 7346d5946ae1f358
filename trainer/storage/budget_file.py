"""Store the rollout budget's memory in a checkpoint, as a NumPy archive that holds no pickle."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollout.batch import Array
from trainer.storage.archives import warning_if_damaged, write_optional

BUDGET = "rollout_budget.npz"


class BudgetState(NamedTuple):
    """The memory of each training row, and the sums behind the run's averages."""

    rows: Array
    sums: Array


def write_budget(state: BudgetState | None, folder: Path) -> None:
    """Write the state into a checkpoint's folder. Without it, a resume starts with no memory."""
    write_optional(folder / BUDGET, state._asdict() if state else {})


def read_budget(folder: Path) -> BudgetState | None:
    """Return the state that a checkpoint's folder holds, if its run had a budget."""
    if (file := folder / BUDGET).exists():
        with warning_if_damaged(file, "the rollout budget starts afresh"), np.load(file) as archive:
            return BudgetState(archive["rows"], archive["sums"])
    return None


def never_solved(rows: Array, fewest_responses: int) -> Array:
    """Return the rows on which none of that many responses has scored above 0, most tried first."""
    found = np.flatnonzero(rows["unsolved"] >= fewest_responses)
    return found[np.argsort(-rows["unsolved"][found], kind="stable")]
