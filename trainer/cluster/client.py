"""What the driver's clients of a worker group have in common."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from config.errors import DivergedError
from config.log import log
from rollout.batch import Batch
from single_controller.base.group import WorkerGroup
from trainer.cluster.stop_signals import StopSignals
from trainer.console.bars import bar, is_terminal


class Client:
    """The driver's side of a worker group. It shows the workers' progress and warnings."""

    def __init__(self, group: WorkerGroup, stop: StopSignals) -> None:
        self.group = group
        self.stop = stop

    def check_alive(self) -> None:
        """Raise if a stop signal has come, or if a worker has died while the driver was scoring."""
        self.stop.check()
        self.group.check_alive("reward")

    def status(self) -> dict[str, float]:
        """Show the workers' new warnings, and return the highest of each memory metric."""
        answers = self.group.status()
        show_warnings(answers)
        return {name: max(metrics[name] for metrics, _ in answers) for name in answers[0][0]}

    @contextmanager
    def _showing_progress(self, name: str, units: int) -> Iterator[None]:
        with bar(name, recurs=True) as show:
            if is_terminal():
                self.group.on_progress = lambda done: show(done / max(units, 1))
            yield
            self.group.on_progress = None


def show_warnings(statuses: Iterable[tuple[dict[str, float], list[str]]]) -> None:
    """Log each distinct warning in the workers' answers to `status`."""
    for message in dict.fromkeys(message for _, messages in statuses for message in messages):
        log.warning("%s", message)


def require_finite(batch: Batch, column: str, model: str) -> None:
    """Raise `DivergedError` if a column that a model has computed is NaN or infinite at a trained
    token."""
    if bad := np.count_nonzero(~np.isfinite(batch.trained(getattr(batch, column)))):
        what = "values" if column == "values" else "log-probs"
        raise diverged(f"The {model}'s {what} are NaN or infinite at {bad:,} token(s)")


def diverged(symptom: str) -> DivergedError:
    """Return the error for a model whose numbers have overflowed."""
    return DivergedError(
        f"{symptom}: training has diverged. Lower the learning rate, or look for huge rewards."
    )
