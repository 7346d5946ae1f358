"""What the driver's clients of a worker group have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

from config.log import log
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
        for message in dict.fromkeys(message for _, messages in answers for message in messages):
            log.warning("%s", message)
        return {name: max(metrics[name] for metrics, _ in answers) for name in answers[0][0]}

    @contextmanager
    def _showing_progress(self, name: str, units: int) -> Iterator[None]:
        with bar(name, recurs=True) as show:
            if is_terminal():
                self.group.on_progress = lambda done: show(done / max(units, 1))
            yield
            self.group.on_progress = None
