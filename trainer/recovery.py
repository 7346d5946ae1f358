"""Which faults are worth a new group of workers."""

import logging

from config.errors import RunError, TemporaryError
from single_controller.ray.failure import Fault, WorkerError

log = logging.getLogger("tandem")


class Recovery:
    def __init__(self, limit: int) -> None:
        self.restarts = 0
        self._limit = limit
        self._resumed_steps: list[int] = []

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
