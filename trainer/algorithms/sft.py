"""Supervised fine-tuning: the loss is the negative log-likelihood of the demonstrations."""

from functools import partial

from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.base import Algorithm, Schedule
from trainer.algorithms.registry import register_algorithm
from trainer.cluster.models import Models
from trainer.cluster.update_metrics import token_metrics
from trainer.monitoring.meter import Meter
from workers.losses.objectives import supervised_loss


@register_algorithm("sft")
class Sft(Algorithm):
    """The SFT step, which is one optimizer step on the whole batch."""

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self._loss = partial(supervised_loss, config=config.actor)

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
