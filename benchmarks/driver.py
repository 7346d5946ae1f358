"""Drive started workers by hand, one call at a time, as benchmarks and tests do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.choice import algorithm_class, roles_of
from trainer.cluster.start import Workers, start_workers
from trainer.monitoring.meter import Meter
from workers.colocated import ColocatedWorker


class Driver:
    """A stand-in for the training loop, with the workers' clients and the config's algorithm."""

    def __init__(self, workers: Workers) -> None:
        assert workers.training
        self.config, self.group = workers.config, workers.group
        self.training = workers.training
        self.generator: Any = workers.generator
        self._algorithm: Any = algorithm_class(self.config)(self.config, self.training, 1, None)

    def update_actor(self, batch: Batch, lr: float) -> Meter:
        self._algorithm.update_actor(batch, lr, meter := Meter())
        return meter

    def update_critic(self, batch: Batch, lr: float) -> Meter:
        self._algorithm.update_critic(batch, lr, meter := Meter())
        return meter


@contextmanager
def started(
    config: Config, log_dir: Path, worker_class: type[ColocatedWorker] = ColocatedWorker
) -> Iterator[Driver]:
    """Start workers as a launch would."""
    with start_workers(config, roles_of, log_dir, worker_class=worker_class) as workers:
        yield Driver(workers)
