"""What the loop asks of a source of batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from rollout.batch import Batch
from trainer.monitoring.episodes.groups import Outcome
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from trainer.storage.snapshot import Snapshot


class Source(ABC):
    """A source of one batch of episodes per step."""

    snapshot: Snapshot
    """Its state as of the last batch. Before the first, that is where the run starts."""
    dropped: Sequence[Outcome] = ()
    """The groups that were scored on the way to the last batch, and are not trained on."""

    @abstractmethod
    def next(self, meter: Meter) -> Batch:
        """Return the next step's episodes."""

    @abstractmethod
    def metrics(self, episodes: Batch) -> Metrics:
        """Describe the episodes of a step. The loop calls it once for each step."""
