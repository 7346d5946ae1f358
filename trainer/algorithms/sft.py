"""Supervised fine-tuning: the loss is the negative log-likelihood of the demonstrations."""

import functools

from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.base import Algorithm
from trainer.algorithms.roles import actor_role
from trainer.cluster.dispatch import Update
from trainer.monitoring.meter import Meter
from workers.losses.objectives import supervised_objective
from workers.optim.optimizer import learning_rate
from workers.roles import Roles


class Sft(Algorithm):
    """The SFT step, which is one optimizer step on the whole batch."""

    @classmethod
    def roles(cls, config: Config) -> Roles:
        objective = functools.partial(supervised_objective, config=config.actor)
        return {"actor": actor_role(config, objective)}

    def learn(self, batch: Batch, step: int, meter: Meter) -> None:
        self.client.stop.check()  # From here on the weights change, so the step must be finished.
        self.update_actor(
            batch, learning_rate(self.config.actor.optim, step, self.total_steps), meter
        )

    def update_actor(self, batch: Batch, lr: float, meter: Meter) -> None:
        update = Update(
            batch.only(), lr, len(batch), computed=batch.trainable, counted=batch.trainable
        )
        with meter.time("update_actor"):
            metrics = self.client.update("actor", update).metrics
        for name in ("loss", "lr", "grad_norm"):
            meter[f"train/{name}"] = metrics.pop(f"actor/{name}")
        meter |= metrics | {"train/lr(1e-3)": lr * 1e3, "train/mfu": metrics["perf/mfu/actor"]}
        meter["train/time(s)"] = meter["timing_s/update_actor"]
