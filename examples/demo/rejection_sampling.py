"""Rejection-sampling fine-tuning: sample, keep the right answers, and train on them as SFT does."""

from functools import partial
from typing import Any

from trainer.plugins import (
    OnlineAlgorithm,
    register_algorithm,
    register_settings,
    setting,
    supervised_loss,
)


@register_settings("rejection_sampling")
class Settings:
    min_score: float = setting(1.0)


@register_algorithm("rejection_sampling")
class RejectionSampling(OnlineAlgorithm):
    def __init__(self, config: Any, models: Any) -> None:
        super().__init__(config, models)
        self.loss = partial(supervised_loss, config=config.actor)
        self.kept_so_far = 0

    def learn(self, batch: Any, schedule: Any, meter: Any) -> None:
        right = batch.where(batch.scores >= Settings.min_score)
        self.kept_so_far += len(right)
        meter["rejection_sampling/kept_ratio"] = len(right) / len(batch)
        meter["rejection_sampling/kept_so_far"] = self.kept_so_far
        if len(right):
            with meter.time("update_actor"):
                self.actor.forward_backward(right.only(), self.loss)
                meter |= self.actor.optim_step(schedule.learning_rate(self.actor))

    def state_dict(self) -> dict[str, Any]:
        return {"kept_so_far": self.kept_so_far}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kept_so_far = state.get("kept_so_far", 0)
