"""What the loop asks of a source of episodes, and the source that reads demonstrations from a
file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from rollout.batch import Batch
from trainer.data.demonstrations import DemonstrationSet
from trainer.data.order import PromptOrder
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, source_shares
from trainer.storage.budget_file import BudgetState
from trainer.storage.checkpoint import Backlog

TOTAL_TOKENS = "train/total_tokens(B)"


@dataclass(frozen=True)
class Snapshot:
    """A source's state between two batches, from which a resumed run goes on."""

    prompts_taken: int
    backlog: Backlog = field(default_factory=Backlog)
    episodes: list[Batch] = field(default_factory=list)
    """What the groups of the backlog have generated so far."""
    sampler_state: str = ""
    budget: BudgetState | None = None


class EpisodeSource(ABC):
    """A source of one batch of episodes per step."""

    order: PromptOrder
    snapshot: Snapshot
    """Its state as of the last batch."""

    @abstractmethod
    def next(self, meter: Meter) -> Batch:
        """Return the next step's episodes."""

    @abstractmethod
    def metrics(self, episodes: Batch) -> Metrics:
        """Describe the episodes of a step. The loop calls it once for each step."""


class DemonstrationSource(EpisodeSource):
    """A source that reads SFT's rows.

    `last_metrics` are those of the step before, whose token count it continues.
    """

    def __init__(
        self, rows: DemonstrationSet, order: PromptOrder, batch_size: int, last_metrics: Metrics
    ) -> None:
        self.order = order
        self.snapshot = Snapshot(order.prompts_taken)
        self._rows = rows
        self._batch_size = batch_size
        self._taken: list[int] = []
        self._billions = last_metrics.get(TOTAL_TOKENS, 0.0)

    def next(self, meter: Meter) -> Batch:
        self._taken = list(self.order.take(self._batch_size).values())
        self.snapshot = Snapshot(self.order.prompts_taken)
        return self._rows.batch(self._taken)

    def metrics(self, episodes: Batch) -> Metrics:
        tokens = int(episodes.lengths.sum() + episodes.prompt_lengths.sum())
        self._billions += tokens / 1e9
        return {
            "train/global_tokens": tokens,
            "train/trained_tokens": episodes.mask.sum(),
            TOTAL_TOKENS: self._billions,
        } | source_shares(self._rows.source_names(self._taken))
