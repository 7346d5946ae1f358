"""What the driver's handles do around their calls: show progress, warn and check numbers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from config.errors import DivergedError
from config.log import log
from rollout.batch import Batch
from single_controller.base.group import WorkerGroup
from trainer.console.bars import bar, is_terminal


@contextmanager
def showing_progress(group: WorkerGroup, name: str, units: int) -> Iterator[None]:
    """Show a bar within the block, which is full once the workers have done that many units."""
    with bar(name, recurs=True) as show:
        if is_terminal():
            group.on_progress = lambda done: show(done / max(units, 1))
        yield
        group.on_progress = None


def worker_status(group: WorkerGroup) -> dict[str, float]:
    """Show the workers' new warnings, and return the highest of each memory metric."""
    answers = group.status()
    show_warnings(answers)
    return {name: max(metrics[name] for metrics, _ in answers) for name in answers[0][0]}


def show_warnings(statuses: Iterable[tuple[dict[str, float], list[str]]]) -> None:
    """Log each distinct warning in the workers' answers to `status`."""
    for message in dict.fromkeys(message for _, messages in statuses for message in messages):
        log.warning("%s", message)


def require_finite(batch: Batch, column: str, model: str) -> None:
    """Raise `DivergedError` if a model's column is NaN or infinite at a trained token."""
    if bad := np.count_nonzero(~np.isfinite(batch.trained(getattr(batch, column)))):
        what = "values" if column == "values" else "log-probs"
        raise diverged(f"The {model}'s {what} are NaN or infinite at {bad:,} token(s)")


def diverged(symptom: str) -> DivergedError:
    """Return the error for a model whose numbers have overflowed."""
    return DivergedError(
        f"{symptom}: training has diverged. Lower the learning rate, or look for huge rewards."
    )
