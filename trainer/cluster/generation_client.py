"""The driver's client of the generation workers: episodes go in, and a batch of responses comes out."""

import itertools
import math
from dataclasses import replace

import numpy as np

from rollout.batch import Batch
from rollout.engines.base import Sampling
from rollout.engines.settings import EngineSettings
from rollout.episodes import Episode
from rollout.scheduler import StopPolicy
from single_controller.base.group import WorkerGroup
from trainer.cluster.client import Client, require_finite
from trainer.cluster.stop_signals import StopSignals


class GenerationClient(Client):
    """A client that spreads episodes over the engine's replicas, and collects their responses."""

    def __init__(self, group: WorkerGroup, stop: StopSignals, settings: EngineSettings) -> None:
        super().__init__(group, stop)
        self.settings = settings
        self._replica_size = settings.rollout.tensor_model_parallel_size
        self._replicas = group.world_size // self._replica_size

    def sync_weights(self) -> None:
        """Wake the engines, and give them the newest weights."""
        self.group.sync_weights()

    def generate(
        self,
        episodes: list[Episode],
        sampling: Sampling,
        stream: str,
        policy: StopPolicy | None = None,
        name: str = "generation",
    ) -> Batch:
        """Run the episodes, and return them in the order of their ids. `stream` seeds the sampling."""
        rollout, ranks, policy = self.settings.rollout, self.group.world_size, policy or StopPolicy()
        if rollout.dynamic_dispatch:
            # Half of the work is held back, or there would be none left to hand to a replica that is early.
            in_flight = math.ceil(len(episodes) / self._replicas / min(self._replicas, 2))
            policy = replace(policy, max_in_flight=min(rollout.max_num_seqs, in_flight))
        by_rank: list[list[Episode]] = [[] for _ in range(ranks)]
        by_rank[:: self._replica_size] = self._by_replica(episodes, policy)
        with self._showing_progress(name, len(episodes)):
            answers = self.group.generate(by_rank, [sampling] * ranks, [stream] * ranks, [policy] * ranks)
        self.stop.check()
        batch = Batch.concat(answers[:: self._replica_size])
        require_finite(batch, "sampler_log_probs", "engine")
        if (np.diff(batch.ids) <= 0).any():
            batch = batch.take(np.argsort(batch.ids))
        # The workers leave the images out of their answers, and the driver's own prompts still have them.
        prompts = {episode.prompt.group_id: episode.prompt for episode in episodes}
        return batch.with_columns(prompts={key: prompt for key, prompt in prompts.items() if key in batch.prompts})

    def _by_replica(self, episodes: list[Episode], policy: StopPolicy) -> list[list[Episode]]:
        if self.settings.rollout.dynamic_dispatch:
            return [episodes] * self._replicas
        if policy.min_complete_groups:  # Groups must stay together, and the oldest are spread over all replicas.
            by_replica: list[list[Episode]] = [[] for _ in range(self._replicas)]
            groups = itertools.groupby(episodes, lambda episode: episode.prompt.group_id)
            for number, (_, group) in enumerate(groups):
                by_replica[number % self._replicas] += group
            return by_replica
        # Consecutive episodes go to one replica, so that a prompt is cached in one place.
        bounds = np.linspace(0, len(episodes), self._replicas + 1).round().astype(int)
        return [episodes[start:end] for start, end in itertools.pairwise(bounds)]
