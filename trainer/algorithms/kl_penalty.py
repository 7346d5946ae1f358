"""Turn a score per response into a reward per token, less any KL penalty."""

import numpy as np
import torch

from config.schema import AlgorithmConfig
from rollout.batch import Array, Batch
from trainer.monitoring.meter import Meter
from workers.losses.kl import kl_estimate


class TokenRewards:
    """The stage that computes per-token rewards. It holds the coefficient of the KL penalty."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self.kl_coefficient = config.kl_ctrl.kl_coef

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
        """Return the rewards minus the KL penalty, log the penalty, and adapt its coefficient."""
        bypass = self._config.rollout_correction.bypass_mode
        old_log_probs = torch.tensor(batch.sampler_log_probs if bypass else batch.old_log_probs)
        ref_log_probs = torch.tensor(batch.ref_log_probs)
        kl = np.where(
            batch.mask,
            kl_estimate(old_log_probs, ref_log_probs, self._config.kl_penalty).numpy(),
            0,
        )
        mean_kl = float(np.mean(batch.row_sums(kl) / np.maximum(batch.row_sums(batch.mask), 1)))
        coefficient = self.kl_coefficient
        meter |= {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": coefficient}
        self.adapt(mean_kl, len(batch))
        return rewards - coefficient * kl

    def adapt(self, kl: float, sequences: int) -> None:
        """Move an adaptive coefficient, given the mean KL of this many sequences."""
        control = self._config.kl_ctrl
        if control.type == "adaptive":
            error = min(max(kl / control.target_kl - 1, -0.2), 0.2)
            self.kl_coefficient *= 1 + error * sequences / control.horizon
