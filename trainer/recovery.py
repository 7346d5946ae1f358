"""Which faults are worth a new group of workers."""

import logging
import re

from config.errors import RunError, TemporaryError
from config.schema import Config
from single_controller.ray.failure import Fault, WorkerError
from trainer.dispatch import BUDGET_KEYS, TOKEN_BUDGET

log = logging.getLogger("tandem")
OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|can't allocate memory")
MOST_HALVINGS = 5


class Recovery:
    def __init__(self, limit: int) -> None:
        self.restarts = 0
        self._limit = limit
        self._halvings = 0
        self._resumed_steps: list[int] = []

    def with_smaller_passes(self, error: WorkerError, config: Config) -> Config | None:
        """The settings to go on with, if a model ran out of memory. They give the same gradient."""
        is_pass = error.phase.startswith(("update_", "compute_")) and OUT_OF_MEMORY.search(str(error))
        budgets = {key: (config.value(key) or TOKEN_BUDGET[config.trainer.device]) // 2 for key in BUDGET_KEYS}
        if not is_pass or self._halvings == MOST_HALVINGS or not min(budgets.values()):
            return None
        self._halvings, self.restarts = self._halvings + 1, self.restarts + 1
        log.warning(
            "warning: Rank %d ran out of memory in %s. Going on from the last checkpoint with half the token budgets, "
            "which leaves the gradient as it is. To start that way, set %s=%d.",
            *(error.rank, error.phase, BUDGET_KEYS[0], budgets[BUDGET_KEYS[0]]),
        )
        return config.with_values(budgets)

    def allow(self, error: WorkerError, finished_step: int, saved_step: int) -> None:
        """Raises unless the run should go on from `saved_step`."""
        if error.fault is Fault.EXCEPTION:
            raise error
        ending = TemporaryError if error.fault is Fault.NODE else RunError
        if not finished_step:
            reason = "No step had been finished, so it would likely come again"
        elif self._resumed_steps.count(saved_step) >= self._limit:
            reason = f"The {self._limit} restart(s) of trainer.max_restarts since the last checkpoint are used up"
        else:
            self.restarts += 1
            self._resumed_steps.append(saved_step)
            log.warning("warning: %s\nStarting new workers, to go on after step %d.", error, saved_step)
            return
        raise ending(f"{error}\n{reason}.") from None
