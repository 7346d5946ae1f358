"""Settings for advantage estimation, the KL penalty, dynamic sampling and rollout correction."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import section, setting

KlEstimator = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "k1+", "k3+", "low_var_kl+"
]


@dataclass(frozen=True)
class KlControlConfig:
    """The coefficient of the KL penalty in the reward, and how it adapts."""

    type: Literal["fixed", "adaptive"] = setting("fixed")
    """Whether kl_coef stays fixed or adapts to steer the KL towards target_kl."""
    kl_coef: float = setting(0.001, at_least=0)
    """Coefficient of the KL penalty in the reward."""
    target_kl: float = setting(0.1, above=0)
    """KL that the adaptive controller aims for."""
    horizon: float = setting(10000.0, above=0)
    """Number of sequences over which the adaptive controller adjusts the coefficient."""


@dataclass(frozen=True)
class FilterGroupsConfig:
    """DAPO's dynamic sampling, which drops groups without a learning signal."""

    enable: bool = setting(False)
    """Use dynamic sampling: replace each group whose responses all get the same score."""
    metric: str | None = setting(None)
    """Key of the reward function's result that is compared within a group; null compares the
    reward."""
    max_num_gen_batches: int = setting(0)
    """Maximum number of generation batches for one step; 0 or less means no limit."""


@dataclass(frozen=True)
class RolloutBudgetConfig:
    """The rollout budget: dynamic sampling that avoids generating groups without a signal."""

    enable: bool = setting(False)
    """Fill each batch with groups that have signal, by starting groups small and rarely drawing
    predictable prompts."""
    first_samples: int | None = setting(None, at_least=2)
    """Number of responses with which a group starts; null is a quarter of rollout.n, and at least
    2."""
    min_draw_probability: float = setting(0.05, above=0, at_most=1)
    """Lowest probability with which a prompt gets a group when its turn comes; 1 never skips
    one."""
    half_life_steps: float = setting(100.0, above=0)
    """Number of steps after which a prompt's earlier results count half."""


@dataclass(frozen=True)
class RolloutCorrectionConfig:
    """The correction for the mismatch between the rollout engine's policy and the trainer's."""

    rollout_is: Literal["token", "sequence"] | None = setting(None)
    """Importance-weight the loss by trainer over rollout probability, per token or per sequence;
    null is off."""
    rollout_is_threshold: float = setting(2.0, above=0)
    """Value at which the importance weights are truncated."""
    rollout_is_batch_normalize: bool = setting(False)
    """Divide the importance weights by their mean over the batch."""
    rollout_rs: list[str] = setting([])
    """Rejection sampling rules that mask tokens or sequences, such as token_k1 or seq_max_k2."""
    rollout_rs_threshold: list[str] = setting([])
    """Thresholds of the rollout_rs rules, one for all or one per rule; a k1 rule also takes
    low_high."""
    bypass_mode: bool = setting(False)
    """Use the rollout engine's log-probs as the old log-probs instead of recomputing them."""
    loss_type: Literal["ppo_clip", "reinforce"] = setting("ppo_clip")
    """Policy loss that is used in bypass mode."""

    @property
    def uses_importance_weights(self) -> bool:
        """Whether the loss is multiplied by importance weights.

        In bypass mode, PPO's ratio already is that weight.
        """
        return bool(self.rollout_is) and (not self.bypass_mode or self.loss_type == "reinforce")


@dataclass(frozen=True)
class AlgorithmConfig:
    """The `algorithm` section, which says how rewards become advantages."""

    name: str | None = setting(None)
    """Algorithm that a file in trainer.plugins has registered; null is the built-in one that the
    estimator and the loss describe."""
    adv_estimator: str = setting("gae")
    """Advantage estimator, such as gae, grpo, rloo, remax or reinforce_plus_plus; gae trains a
    critic."""
    gamma: float = setting(1.0, at_least=0, at_most=1)
    """Discount factor per token."""
    lam: float = setting(1.0, at_least=0, at_most=1)
    """Lambda of generalized advantage estimation (GAE)."""
    norm_adv_by_std_in_grpo: bool = setting(True)
    """Divide GRPO's advantages by the standard deviation of the group's rewards."""
    gdpo_reward_keys: list[str] = setting([])
    """Keys of the reward function's result that GDPO normalises separately."""
    gdpo_reward_weights: list[float] = setting([])
    """Weight of each of gdpo_reward_keys; an empty list gives each the weight 1."""
    use_kl_in_reward: bool = setting(False)
    """Subtract a KL penalty against the reference model from each token's reward."""
    kl_penalty: KlEstimator = setting("kl")
    """Estimator of the KL penalty in the reward."""
    kl_ctrl: KlControlConfig = section(KlControlConfig)
    mask_truncated_samples: bool = setting(False)
    """Give zero advantage to a response that hit the length limit and scored 0."""
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_budget: RolloutBudgetConfig = section(RolloutBudgetConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)

    @property
    def reads_old_log_probs(self) -> bool:
        """Whether the rewards or their correction need the old log-probs before the update."""
        correction = self.rollout_correction
        in_reward = self.use_kl_in_reward and not correction.bypass_mode
        normalizes = correction.uses_importance_weights and correction.rollout_is_batch_normalize
        return in_reward or bool(correction.rollout_rs) or normalizes

    @property
    def filter_key(self) -> str | None:
        """The section that keeps groups without signal out of the batches, or None if none does."""
        if self.rollout_budget.enable:
            return "algorithm.rollout_budget"
        return "algorithm.filter_groups" if self.filter_groups.enable else None
