"""From a score per response to a reward per token, less the KL penalty where that is on."""

import numpy as np
import torch

from config.schema import AlgorithmConfig, KlControlConfig
from rollout.batch import Array, Batch
from trainer.monitoring.meter import Meter
from workers.losses.kl import kl_estimate


class KlController:
    def __init__(self, config: KlControlConfig) -> None:
        self._config = config
        self.coefficient = config.kl_coef

    def update(self, kl: float, sequences: int) -> None:
        if self._config.type == "adaptive":
            error = min(max(kl / self._config.target_kl - 1, -0.2), 0.2)
            self.coefficient *= 1 + error * sequences / self._config.horizon


class TokenRewards:
    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self.controller = KlController(config.kl_ctrl)

    def add_to(self, batch: Batch, meter: Meter) -> Batch:
        """Every row has a trained token, and the last of them carries the score."""
        rewards = np.zeros(len(batch.mask), dtype=np.float32)
        from_the_end = np.array([mask[::-1].argmax() for mask in batch.split(batch.mask)], dtype=np.int64)
        rewards[batch.offsets[1:] - 1 - from_the_end] = batch.scores
        return batch.with_columns(
            rewards=self.penalise(rewards, batch, meter) if self._config.use_kl_in_reward else rewards
        )

    def penalise(self, rewards: Array, batch: Batch, meter: Meter) -> Array:
        bypass = self._config.rollout_correction.bypass_mode
        old, ref = (
            torch.tensor(batch.sampler_log_probs if bypass else batch.old_log_probs),
            torch.tensor(batch.ref_log_probs),
        )
        kl = np.where(batch.mask, kl_estimate(old, ref, self._config.kl_penalty).numpy(), 0)
        mean = float(np.mean(batch.row_sums(kl) / np.maximum(batch.row_sums(batch.mask), 1)))
        coefficient = self.controller.coefficient
        meter |= {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": coefficient}
        self.controller.update(mean, len(batch))
        return rewards - coefficient * kl
