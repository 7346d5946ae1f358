"""Drive started workers by hand, one call at a time, as benchmarks and tests do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.policy_gradient import OLD_POLICY, PolicyGradient
from trainer.algorithms.registry import algorithm_class, roles_of
from trainer.cluster.start import Workers, start_workers
from trainer.monitoring.meter import Meter
from workers.colocated import ColocatedWorker


class Driver:
    """A stand-in for the training loop, with the workers' handles and the config's algorithm."""

    def __init__(self, workers: Workers) -> None:
        assert workers.models
        self.config, self.group = workers.config, workers.group
        self.models = workers.models
        self.generator: Any = workers.generator
        self._algorithm: Any = algorithm_class(self.config)(self.config, self.models)

    def with_old_log_probs(self, batch: Batch) -> Batch:
        columns = OLD_POLICY
        if isinstance(self._algorithm, PolicyGradient):
            columns = self._algorithm.old_policy_columns()
        return self.models.actor.forward(batch, **columns)

    def with_ref_log_probs(self, batch: Batch) -> Batch:
        return self.models["ref"].forward(batch, ref_log_probs="log_probs")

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
