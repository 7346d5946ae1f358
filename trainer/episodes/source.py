"""The sources of a step's episodes: rollouts of the next prompts, or demonstrations from a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from rollout.batch import Batch
from trainer.data.demonstrations import DemonstrationSet
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.episodes.agents import trace_metrics
from trainer.episodes.backlog import responses_of
from trainer.episodes.sampler import Sampler
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, episode_metrics
from trainer.storage.checkpoint import Backlog

TOTAL_TOKENS = "train/total_tokens(B)"
Prepare = Callable[[Batch, PromptSet, Sampler, Meter], Batch]


class EpisodeSource(ABC):
    """A source of one batch of episodes per step. Its state is its place in `order`, and its `backlog`."""

    order: PromptOrder
    backlog = Backlog()

    @abstractmethod
    def next(self, meter: Meter) -> Batch:
        """Return the next step's episodes."""

    @abstractmethod
    def metrics(self, episodes: Batch) -> Metrics:
        """Describe the episodes of a step. The loop calls it once for each step."""


@dataclass
class RolloutSource(EpisodeSource):
    """A source that samples and scores responses to the next prompts. The algorithm's `prepare` adds its columns."""

    sampler: Sampler
    prompts: PromptSet
    order: PromptOrder
    prepare: Prepare

    def next(self, meter: Meter) -> Batch:
        return self.prepare(self._episodes(meter), self.prompts, self.sampler, meter)

    def metrics(self, episodes: Batch) -> Metrics:
        metrics = episode_metrics(episodes, self.sampler.settings.data.max_prompt_length)
        return metrics if episodes.traces is None else metrics | trace_metrics(episodes.traces)

    def _episodes(self, meter: Meter) -> Batch:
        return self._sample(self.sampler.settings.data.train_batch_size, meter)

    def _sample(self, prompts: int, meter: Meter) -> Batch:
        """Sample this many prompts. A run that was resumed without partial rollouts first finishes its backlog."""
        backlog, self.backlog = self.backlog, Backlog()
        rows = dict(zip(backlog.draws, backlog.rows, strict=True))
        rows |= self.order.take(max(0, prompts - len(rows)))
        config, started = self.sampler.settings.rollout, responses_of(backlog)
        return self.sampler.score(
            self.sampler.generate(self.prompts, rows, config, meter, started=started), self.prompts, meter
        )


class DemonstrationSource(EpisodeSource):
    """A source that reads SFT's rows. `last_metrics` are those of the step before, whose token count it continues."""

    def __init__(self, rows: DemonstrationSet, order: PromptOrder, batch_size: int, last_metrics: Metrics) -> None:
        self.order = order
        self._rows = rows
        self._batch_size = batch_size
        self._billions = last_metrics.get(TOTAL_TOKENS, 0.0)

    def next(self, meter: Meter) -> Batch:
        return self._rows.batch(list(self.order.take(self._batch_size).values()))

    def metrics(self, episodes: Batch) -> Metrics:
        tokens = int(episodes.lengths.sum() + episodes.prompt_lengths.sum())
        self._billions += tokens / 1e9
        return {
            "train/global_tokens": tokens,
            "train/trained_tokens": episodes.mask.sum(),
            TOTAL_TOKENS: self._billions,
        }
