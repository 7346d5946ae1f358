"""What the algorithms share that learn from given rows, with one optimizer step on each batch."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Protocol, cast

from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.base import Algorithm, Schedule, Setup
from trainer.cluster.models import Models
from trainer.cluster.update_metrics import Pass, token_metrics
from trainer.console.bars import bar
from trainer.curriculum.base import Curricula, Curriculum
from trainer.episodes.source import Source
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, source_shares
from trainer.storage.snapshot import Snapshot

TOTAL_TOKENS = "train/total_tokens(B)"


class GivenRows(Protocol):
    """A split whose rows include the replies."""

    def batch(self, rows: list[int]) -> Batch: ...

    def source_names(self, rows: list[int]) -> list[str] | None: ...


class SupervisedAlgorithm(Algorithm):
    """An algorithm that samples nothing, and logs under the names of verl's SFT trainer."""

    always_validates_at_end = True

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self.batch_size = config.data.train_batch_size

    @abstractmethod
    def forward_backward(self, batch: Batch, meter: Meter) -> Pass:
        """Add the batch's gradient."""

    def source(self, setup: Setup, curricula: Curricula, start: Snapshot) -> Source:
        [curriculum], rows = curricula.values(), cast(GivenRows, setup.training_rows.first)
        return RowSource(rows, curriculum, self.batch_size, start)

    def learn(self, batch: Batch, schedule: Schedule, meter: Meter) -> None:
        self.update_actor(batch, schedule.learning_rate(self.actor), meter)

    def update_actor(self, batch: Batch, lr: float, meter: Meter) -> None:
        with meter.time("update_actor"):
            done = self.forward_backward(batch, meter)
            meter |= self.actor.optim_step(lr) | token_metrics(done.rows, [done])
        for name in ("loss", "lr", "grad_norm"):
            if f"actor/{name}" in meter:
                meter[f"train/{name}"] = meter.pop(f"actor/{name}")
        meter["train/lr(1e-3)"] = lr * 1e3
        meter["train/mfu"] = meter["perf/mfu/actor"]
        meter["train/time(s)"] = meter["timing_s/update_actor"]

    def validation_batches(self, setup: Setup) -> Iterator[Batch]:
        rows = setup.validation_rows.first
        with bar("validation", recurs=True) as show:
            for numbers in in_batches(len(rows), self.batch_size):
                self.models.stop.check()
                show(numbers[0] / len(rows))
                yield cast(GivenRows, rows).batch(numbers)


def in_batches(count: int, size: int) -> list[list[int]]:
    """Cut the numbers of that many rows into batches, in order."""
    numbers = range(count)
    return [list(numbers[start : start + size]) for start in numbers[::size]]


class RowSource(Source):
    """A source that reads the given rows, in the curriculum's order."""

    def __init__(
        self, rows: GivenRows, curriculum: Curriculum, batch_size: int, start: Snapshot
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
