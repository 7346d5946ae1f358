"""Settings of how scores become advantages."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import section, setting

KlEstimator = Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "k1+", "k3+", "low_var_kl+"]


@dataclass(frozen=True)
class KlControlConfig:
    type: Literal["fixed", "adaptive"] = setting("fixed", "Whether the coefficient steers towards target_kl")
    kl_coef: float = setting(0.001, "Weight of the KL in the reward", at_least=0)
    target_kl: float = setting(0.1, "KL at which the adaptive coefficient rests", above=0)
    horizon: float = setting(10000.0, "Sequences over which it adapts", above=0)


@dataclass(frozen=True)
class FilterGroupsConfig:
    enable: bool = setting(False, "Dynamic sampling: replace the groups whose responses all score the same")
    metric: str | None = setting(None, "Field of the reward function's dict to compare; null is the reward")
    max_num_gen_batches: int = setting(0, "Limit on the rounds of sampling for one step; 0 or less is none")


@dataclass(frozen=True)
class RolloutCorrectionConfig:
    rollout_is: Literal["token", "sequence"] | None = setting(
        None, "Weight the loss by trainer over sampler probability"
    )
    rollout_is_threshold: float = setting(2.0, "Cap on those weights", above=0)
    rollout_is_batch_normalize: bool = setting(False, "Divide them by their mean")
    rollout_rs: list[str] = setting([], "Rules that reject tokens or sequences, such as token_k1 or seq_max_k2")
    rollout_rs_threshold: list[str] = setting([], "Their bounds, one for all or one each; low_high for k1")
    bypass_mode: bool = setting(False, "Take the sampler's log-probs as the old policy")
    loss_type: Literal["ppo_clip", "reinforce"] = setting("ppo_clip", "The loss in bypass mode")

    @property
    def weighs(self) -> bool:
        """In bypass mode, PPO's ratio already is the importance weight."""
        return bool(self.rollout_is) and (not self.bypass_mode or self.loss_type == "reinforce")


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: str = setting("gae", "How rewards become advantages; gae trains a critic")
    gamma: float = setting(1.0, "Discount per token", at_least=0, at_most=1)
    lam: float = setting(1.0, "GAE's lambda", at_least=0, at_most=1)
    norm_adv_by_std_in_grpo: bool = setting(True, "Divide by the group's standard deviation")
    use_kl_in_reward: bool = setting(False, "Subtract the KL to the reference model from each token's reward")
    kl_penalty: KlEstimator = setting("kl", "Estimator of that KL")
    kl_ctrl: KlControlConfig = section(KlControlConfig)
    mask_truncated_samples: bool = setting(False, "No advantage for a response that was cut off and scored 0")
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)
