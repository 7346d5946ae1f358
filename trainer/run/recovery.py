"""Decide which faults are worth a new group of workers."""

from config.errors import RunError, TemporaryError
from config.log import log
from config.schema import Config
from single_controller.base.errors import Fault, WorkerError
from trainer.memory.advice import as_overrides
from trainer.memory.out_of_memory import OutOfMemoryError


class Recovery:
    """A restart policy that allows up to `limit` restarts from each checkpoint."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._resumed_steps: list[int] = []

    @property
    def restarts(self) -> int:
        return len(self._resumed_steps)

    def with_less_memory(self, error: OutOfMemoryError, saved_step: int) -> Config:
        """Return the config to go on with after `saved_step`.

        Raise if none needs less, or no restart is left.
        """
        if not error.changes:
            raise error
        self._count(error, saved_step)
        log.warning(
            "warning: Rank %s ran out of memory in %s. %s, with settings that need less and give "
            "the same gradient. To start that way, set %s",
            error.rank,
            error.phase,
            f"Going on from the checkpoint of step {saved_step}"
            if saved_step
            else "With no checkpoint yet, starting over",
            as_overrides(error.changes),
        )
        return error.config.with_values(error.changes)

    def allow(self, error: WorkerError, finished_step: int, saved_step: int) -> None:
        """Raise unless the run should go on from `saved_step`."""
        if error.fault is Fault.EXCEPTION:
            raise error
        if not finished_step:
            raise _ending(
                error, "No step had been finished, so it would likely come again"
            ) from None
        self._count(error, saved_step)
        log.warning("warning: %s\nStarting new workers, to go on after step %d.", error, saved_step)

    def _count(self, error: WorkerError, saved_step: int) -> None:
        if self._resumed_steps.count(saved_step) >= self._limit:
            raise _ending(
                error,
                f"The {self._limit} restart(s) of trainer.max_restarts since the last checkpoint "
                "are used up",
            ) from None
        self._resumed_steps.append(saved_step)


def _ending(error: WorkerError, reason: str) -> RunError:
    kind = TemporaryError if error.fault is Fault.NODE else RunError
    return kind(f"{error}\n{reason}.")
