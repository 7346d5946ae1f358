"""What the loop asks of a source of batches, and the source that reads demonstrations."""

from abc import ABC, abstractmethod

from rollout.batch import Batch
from trainer.curriculum.base import Curriculum
from trainer.data.demonstrations import DemonstrationSet
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, source_shares
from trainer.storage.snapshot import Snapshot

TOTAL_TOKENS = "train/total_tokens(B)"


class Source(ABC):
    """A source of one batch of episodes per step."""

    snapshot: Snapshot
    """Its state as of the last batch. Before the first, that is where the run starts."""

    @abstractmethod
    def next(self, meter: Meter) -> Batch:
        """Return the next step's episodes."""

    @abstractmethod
    def metrics(self, episodes: Batch) -> Metrics:
        """Describe the episodes of a step. The loop calls it once for each step."""


class DemonstrationSource(Source):
    """A source that reads SFT's rows, in the curriculum's order."""

    def __init__(
        self, rows: DemonstrationSet, curriculum: Curriculum, batch_size: int, start: Snapshot
    ) -> None:
        self.snapshot = start
        self._rows = rows
        self._curriculum = curriculum
        self._batch_size = batch_size
        self._taken: list[int] = []
        self._billions = start.progress.metrics.get(TOTAL_TOKENS, 0.0)

    def next(self, meter: Meter) -> Batch:
        step = self.snapshot.step + 1
        self._taken = [draw.row for draw in self._curriculum.draw(self._batch_size, step)]
        self.snapshot = Snapshot.of(step, episodes=[], **self._curriculum.state_dict())
        return self._rows.batch(self._taken)

    def metrics(self, episodes: Batch) -> Metrics:
        tokens = int(episodes.lengths.sum() + episodes.prompt_lengths.sum())
        self._billions += tokens / 1e9
        return {
            "train/global_tokens": tokens,
            "train/trained_tokens": episodes.mask.sum(),
            TOTAL_TOKENS: self._billions,
            **source_shares(self._rows.source_names(self._taken)),
        }
