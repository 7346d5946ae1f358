"""Supervised fine-tuning: the loss is the negative log-likelihood of the demonstrations."""

from functools import partial

from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.base import Algorithm, Schedule, Setup
from trainer.algorithms.registry import register_algorithm
from trainer.cluster.models import Models
from trainer.cluster.update_metrics import token_metrics
from trainer.console.bars import bar
from trainer.curriculum.base import Curriculum
from trainer.data.demonstrations import DemonstrationSet
from trainer.episodes.source import Source
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, source_shares
from trainer.storage.snapshot import Snapshot
from workers.losses.objectives import supervised_loss

TOTAL_TOKENS = "train/total_tokens(B)"


@register_algorithm("sft")
class Sft(Algorithm):
    """The SFT step, which is one optimizer step on the whole batch."""

    always_validates_at_end = True

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self._batch_size = config.data.train_batch_size
        self._loss = partial(supervised_loss, config=config.actor)

    def source(self, setup: Setup, curriculum: Curriculum, start: Snapshot) -> Source:
        assert isinstance(setup.training_rows, DemonstrationSet)
        return DemonstrationSource(setup.training_rows, curriculum, self._batch_size, start)

    def learn(self, batch: Batch, schedule: Schedule, meter: Meter) -> None:
        self.update_actor(batch, schedule.learning_rate(self.actor), meter)

    def update_actor(self, batch: Batch, lr: float, meter: Meter) -> None:
        with meter.time("update_actor"):
            done = self.actor.forward_backward(batch.only(), self._loss)
            meter |= self.actor.optim_step(lr) | token_metrics(batch, [done])
        # These are the names of verl's SFT trainer.
        for name in ("loss", "lr", "grad_norm"):
            meter[f"train/{name}"] = meter.pop(f"actor/{name}")
        meter["train/lr(1e-3)"] = lr * 1e3
        meter["train/mfu"] = meter["perf/mfu/actor"]
        meter["train/time(s)"] = meter["timing_s/update_actor"]

    def validate(self, setup: Setup, step: int) -> Metrics:
        """Return the mean loss over all trained tokens of the held-out rows."""
        rows = setup.validation_rows
        assert isinstance(rows, DemonstrationSet)
        numbers = range(len(rows))
        loss = tokens = 0.0
        with bar("validation", recurs=True) as show:
            for start in numbers[:: self._batch_size]:
                self.models.stop.check()
                show(start / len(rows))
                batch = rows.batch(list(numbers[start : start + self._batch_size]))
                if batch := batch.where(batch.trainable):
                    scored = self.actor.forward(batch, old_log_probs="log_probs")
                    loss -= scored.old_log_probs.sum(dtype=float)
                    tokens += batch.mask.sum()
        return {"val/loss": loss / tokens} if tokens else {}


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
