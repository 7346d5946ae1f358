"""Store the rollout budget's memory in a checkpoint, as a NumPy archive that holds no pickle."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from config.errors import first_line
from config.log import log
from rollout.batch import Array
from trainer.storage.archives import READ_ERRORS, write_optional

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
    if not (file := folder / BUDGET).exists():
        return None
    try:
        with np.load(file) as archive:
            return BudgetState(archive["rows"], archive["sums"])
    except READ_ERRORS as error:
        log.warning(
            f"warning: {file} cannot be read ({first_line(error)}), so the rollout budget starts "
            "afresh."
        )
        return None


def never_solved(rows: Array, fewest_responses: int) -> Array:
    """Return the rows on which none of that many responses has scored above 0, most tried first."""
    found = np.flatnonzero(rows["unsolved"] >= fewest_responses)
    return found[np.argsort(-rows["unsolved"][found], kind="stable")]
