"""Turn a score per response into a reward per token, minus the KL penalty if `use_kl_in_reward` is
set."""

import numpy as np
import torch

from config.schema import AlgorithmConfig, KlControlConfig
from rollout.batch import Array, Batch
from trainer.monitoring.meter import Meter
from workers.losses.kl import kl_estimate


class KlController:
    """The coefficient of the KL penalty, which is either fixed or adapts to keep the KL near a
    target."""

    def __init__(self, config: KlControlConfig) -> None:
        self._config = config
        self.coefficient = config.kl_coef

    def update(self, kl: float, sequences: int) -> None:
        """Adapt the coefficient to the mean KL that was measured on this many sequences."""
        if self._config.type == "adaptive":
            error = min(max(kl / self._config.target_kl - 1, -0.2), 0.2)
            self.coefficient *= 1 + error * sequences / self._config.horizon


class TokenRewards:
    """The stage that computes per-token rewards, and holds the KL controller from one step to the
    next."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self.controller = KlController(config.kl_ctrl)

    def add_to(self, batch: Batch, meter: Meter) -> Batch:
        """Return the batch with `rewards`.

        A row's last trained token gets what its turns have left of its score.
        """
        rewards, rest = np.zeros(len(batch.mask), dtype=np.float32), batch.scores
        if batch.turn_rewards is not None:
            rewards[batch.mask] = batch.turn_rewards[batch.mask]
            rest = rest - batch.row_sums(rewards)
        untrained_at_end = np.array(
            [mask[::-1].argmax() for mask in batch.split(batch.mask)], dtype=np.int64
        )
        rewards[batch.offsets[1:] - 1 - untrained_at_end] += rest
        if self._config.use_kl_in_reward:
            rewards = self.penalise(rewards, batch, meter)
        return batch.with_columns(rewards=rewards)

    def penalise(self, rewards: Array, batch: Batch, meter: Meter) -> Array:
        """Return the rewards minus the KL penalty, log the penalty, and update the controller."""
        bypass = self._config.rollout_correction.bypass_mode
        old_log_probs = torch.tensor(batch.sampler_log_probs if bypass else batch.old_log_probs)
        ref_log_probs = torch.tensor(batch.ref_log_probs)
        kl = np.where(
            batch.mask,
            kl_estimate(old_log_probs, ref_log_probs, self._config.kl_penalty).numpy(),
            0,
        )
        mean_kl = float(np.mean(batch.row_sums(kl) / np.maximum(batch.row_sums(batch.mask), 1)))
        coefficient = self.controller.coefficient
        meter |= {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": coefficient}
        self.controller.update(mean_kl, len(batch))
        return rewards - coefficient * kl
