"""Store the rollout budget's memory in a checkpoint, as a NumPy archive that holds no pickle."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from config.errors import first_line
from config.log import log
from rollout.batch import Array

BUDGET = "rollout_budget.npz"


class BudgetState(NamedTuple):
    """The memory of each training row, and the sums behind the run's averages."""

    rows: Array
    sums: Array


def write_budget(state: BudgetState | None, folder: Path) -> None:
    """Write the state into a checkpoint's folder.

    If that fails, the memory starts empty after a resume.
    """
    file = folder / BUDGET
    try:
        file.unlink(missing_ok=True)  # An attempt that was rewound may have left one.
        if state:
            folder.mkdir(parents=True, exist_ok=True)
            np.savez(file, rows=state.rows, sums=state.sums)
    except OSError as error:
        log.warning("warning: %s could not be written: %s", file, error)


def read_budget(folder: Path) -> BudgetState | None:
    """Return the state that a checkpoint's folder holds, if its run had a budget."""
    if not (file := folder / BUDGET).exists():
        return None
    try:
        with np.load(file) as archive:
            return BudgetState(archive["rows"], archive["sums"])
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        log.warning(
            "warning: %s cannot be read (%s), so the rollout budget starts afresh.",
            file,
            first_line(error),
        )
        return None


def never_solved(rows: Array, fewest_responses: int) -> Array:
    """Return the rows on which none of that many responses has scored above 0, those with the most
    responses first."""
    found = np.flatnonzero(rows["unsolved"] >= fewest_responses)
    return found[np.argsort(-rows["unsolved"][found], kind="stable")]
