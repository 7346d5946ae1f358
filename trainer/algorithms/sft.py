"""Supervised fine-tuning: the loss is the negative log-likelihood of the demonstrations."""

from functools import partial

from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.base import Setup
from trainer.algorithms.registry import register_algorithm
from trainer.algorithms.supervised import SupervisedAlgorithm
from trainer.cluster.models import Models
from trainer.cluster.update_metrics import Pass
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from workers.losses.objectives import supervised_loss


@register_algorithm("sft")
class Sft(SupervisedAlgorithm):
    """The SFT step."""

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self._loss = partial(supervised_loss, config=config.actor)

    def forward_backward(self, batch: Batch, meter: Meter) -> Pass:
        return self.actor.forward_backward(batch.only(), self._loss)

    def validate(self, setup: Setup, step: int) -> Metrics:
        """Return the mean loss over all trained tokens of the held-out rows."""
        loss = tokens = 0.0
        for rows in self.validation_batches(setup):
            if batch := rows.where(rows.trainable):
                scored = self.actor.forward(batch, old_log_probs="log_probs")
                loss -= scored.old_log_probs.sum(dtype=float)
                tokens += batch.mask.sum()
        return {"val/loss": loss / tokens} if tokens else {}
