"""The driver's client of the generation workers: episodes go in, and a batch of responses comes
out."""

from collections.abc import Callable

import numpy as np

from rollout.batch import Batch
from rollout.engines.base import Sampling
from rollout.engines.settings import EngineSettings
from rollout.episodes import Episode
from single_controller.base.group import WorkerGroup
from trainer.cluster.background import Background
from trainer.cluster.client import Client
from trainer.cluster.replicas import ColocatedReplicas, Replicas
from trainer.cluster.rollout import Dispatch, Rollout
from trainer.cluster.stop_signals import StopSignals
from trainer.console.bars import bar


class GenerationClient(Client):
    """A client that opens rollouts on the engine's replicas.

    By default, those are in the trainer's `group`.
    """

    def __init__(
        self,
        group: WorkerGroup,
        stop: StopSignals,
        settings: EngineSettings,
        replicas: Replicas | None = None,
    ) -> None:
        super().__init__(group, stop)
        self.settings = settings
        self.replicas = replicas or ColocatedReplicas(
            group, settings.rollout.tensor_model_parallel_size
        )
        self.background = Background()
        """The thread that polls the training rollout during an update. It must not run beside any
        other use."""

    @property
    def replica_count(self) -> int:
        """The number of replicas, including any that are being replaced."""
        return (
            self.replicas.devices or self.group.world_size
        ) // self.settings.rollout.tensor_model_parallel_size

    def sync_weights(self) -> None:
        """Wake the engines, and give them the newest weights."""
        with self.background.suspended():
            self.replicas.sync_weights()

    def open(self, sampling: Sampling, stream: str, dispatch: Dispatch | None = None) -> Rollout:
        """Return a new rollout. `stream` seeds its sampling."""
        default: Dispatch = (
            "half held back" if self.settings.rollout.dynamic_dispatch else "in advance"
        )
        return Rollout(self.replicas, self.settings, sampling, stream, dispatch or default)

    def generate(
        self,
        episodes: list[Episode],
        sampling: Sampling,
        stream: str,
        name: str = "generation",
        on_arrival: Callable[[Batch], None] = lambda batch: None,
    ) -> Batch:
        """Run the episodes under the newest weights, and return them in the order of their ids.

        Any other rollout is paused meanwhile.
        """
        rollout, parts, count = self.open(sampling, stream), [], 0
        with self.background.suspended(), bar(name, recurs=True) as show:
            self.replicas.sync_weights()
            rollout.submit(episodes)
            while rollout.is_running:
                self.replicas.admit_replacements()
                for part in rollout.poll():
                    on_arrival(part)
                    parts.append(part)
                    count += len(part)
                show(count / len(episodes))
                self.stop.check()
        batch = Batch.concat(parts)
        return batch.take(np.argsort(batch.ids)).sharing_prompt_experts()
