"""The policy losses. Each sees complete rows as flat tensors, and returns a loss per token.

They use only methods of tensors, so that a launch's `loss_mode` can be checked without importing
torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from config.schema import ActorConfig, Aggregation, RolloutCorrectionConfig
from tandem_internal.registry import Registry
from workers.losses.centering import SamplerTop, centered_score
from workers.losses.covariance import Selector, highest_covariance, random_within_bounds

if TYPE_CHECKING:
    from torch import Tensor

    from workers.losses.aggregation import Rows

    LossOutput = tuple[Tensor, dict[str, Tensor]]
    """A policy loss returns the loss per token, and per-token metrics by name."""

CLIP_KEYS = ("clip_ratio", "clip_ratio_low", "clip_ratio_high")


@dataclass(frozen=True)
class PolicyInputs:
    """The inputs of a policy loss for one micro-batch.

    Each tensor has one value per response token.
    """

    log_probs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    rows: Rows
    divergence: Tensor | None = None
    """Each token's divergence from the teacher, or None without distillation."""
    selected: Tensor | None = None
    """Whether the loss's `select` has chosen each token, or None if it has no such function."""
    entropy: Tensor | None = None
    """This and the rest are there only if the loss has declared that it needs them."""
    ref_log_probs: Tensor | None = None
    columns: dict[str, Tensor] = field(default_factory=dict)
    sampler_top: SamplerTop | None = None
    """The engine's likeliest tokens, for score centering, whose old policy is the engine."""

    @property
    def log_ratio(self) -> Tensor:
        """The log of the ratio of the current to the old policy, clamped against overflow."""
        return (self.log_probs - self.old_log_probs).clamp(-20, 20)


@dataclass(frozen=True)
class PolicyLoss:
    """A registered policy loss, with the properties that the trainer needs to know about it."""

    function: Callable[[PolicyInputs, ActorConfig], LossOutput]
    zero_without_advantage: bool = False
    """Whether a row whose advantages are all zero has no gradient, so that it can be left out."""
    aggregation: Aggregation | None = None
    """The aggregation that the loss requires, or None if it follows `loss_agg_mode`."""
    per_response: bool = False
    """Whether the loss is one number per row, which is weighted by the geometric mean of its
    importance weights."""
    reads: tuple[str, ...] | None = None
    """The actor's settings that the loss reads, or None if it may read any."""
    select: Selector | None = None
    """A function that chooses tokens from a whole mini-batch, so that the choice does not depend on
    its split."""
    needs_entropy: bool = False
    needs_ref_log_probs: bool = False
    columns: Sequence[str] = ()
    """The further columns that it reads from `PolicyInputs.columns`."""


POLICY_LOSSES: Registry[PolicyLoss] = Registry(PolicyLoss)
register_policy_loss = POLICY_LOSSES.register


def chosen_loss(config: ActorConfig, correction: RolloutCorrectionConfig) -> PolicyLoss:
    """Return the configured loss.

    In bypass mode, the rollout correction's `loss_type` replaces `loss_mode`.
    """
    bypass_loss = {"ppo_clip": "vanilla", "reinforce": "gpg"}[correction.loss_type]
    return POLICY_LOSSES[bypass_loss if correction.bypass_mode else config.policy_loss.loss_mode]


def _clip_ratio(ratio: Tensor, config: ActorConfig) -> Tensor:
    return ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)


def _ppo_clip_loss(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped surrogate loss, and a mask of the tokens at which the clip is active."""
    unclipped, clipped = -advantages * ratio, -advantages * _clip_ratio(ratio, config)
    return unclipped.maximum(clipped), clipped > unclipped


def ppo_clip(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """PPO's clipped loss, as its paper has it."""
    loss, is_clipped = _ppo_clip_loss(inputs.log_ratio.exp(), inputs.advantages, config)
    return loss, {"pg_clipfrac": is_clipped}


@register_policy_loss("vanilla", zero_without_advantage=True, reads=(*CLIP_KEYS, "clip_ratio_c"))
def vanilla(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """Dual-clip PPO: the clipped loss, capped by `clip_ratio_c` at negative advantages."""
    loss, is_clipped = _ppo_clip_loss(inputs.log_ratio.exp(), inputs.advantages, config)
    ceiling = -inputs.advantages * config.clip_ratio_c
    is_dual_clipped = (inputs.advantages < 0) & (loss > ceiling)
    return ceiling.where(is_dual_clipped, loss), {
        "pg_clipfrac": is_clipped,
        "pg_clipfrac_lower": is_dual_clipped,
    }


@register_policy_loss(
    "gspo", zero_without_advantage=True, aggregation="seq-mean-token-mean", reads=CLIP_KEYS
)
def gspo(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """PPO's loss, whose ratio has the sequence's value and the token's gradient."""
    rows, log_ratio = inputs.rows, inputs.log_probs - inputs.old_log_probs
    sequence_log_ratio = rows.spread(rows.mean(log_ratio)).detach() + (
        log_ratio - log_ratio.detach()
    )
    loss, is_clipped = _ppo_clip_loss(
        sequence_log_ratio.clamp(max=10).exp(), inputs.advantages, config
    )
    return loss, {"pg_clipfrac": is_clipped, "ppo_kl": -log_ratio}


@register_policy_loss("cispo", zero_without_advantage=True, reads=CLIP_KEYS)
def cispo(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """REINFORCE weighted by the clipped, detached ratio, so clipped tokens keep a gradient."""
    ratio = inputs.log_ratio.detach().exp()
    clipped = _clip_ratio(ratio, config)
    return -clipped * inputs.advantages * inputs.log_probs, {"pg_clipfrac": clipped != ratio}


@register_policy_loss(
    "geo_mean",
    zero_without_advantage=True,
    aggregation="seq-mean-token-mean",
    per_response=True,
    reads=CLIP_KEYS,
)
def geo_mean(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """GMPO: the advantage times the geometric mean of the ratios, clipped in log space."""
    rows = inputs.rows
    sign = inputs.advantages.sign()
    log_ratio = inputs.log_probs - inputs.old_log_probs
    clipped = log_ratio.clamp(-config.clip_ratio_low, config.clip_ratio_high)
    pessimistic = sign * (sign * log_ratio).minimum(sign * clipped)
    loss = -rows.mean(inputs.advantages) * rows.mean(pessimistic).exp()
    is_clipped = log_ratio != clipped
    metrics = {"pg_clipfrac": is_clipped & (sign > 0), "pg_clipfrac_lower": is_clipped & (sign < 0)}
    return rows.spread(loss), metrics | {"ppo_kl": -log_ratio}


@register_policy_loss("gpg", zero_without_advantage=True, reads=())
def gpg(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """The plain policy gradient (REINFORCE), without a ratio or a clip."""
    return -inputs.advantages * inputs.log_probs, {}


@register_policy_loss(
    "sapo",
    zero_without_advantage=True,
    aggregation="seq-mean-token-mean",
    reads=("tau_pos", "tau_neg"),
)
def sapo(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """A sigmoid gate in place of the clip, with a temperature for each sign of advantage."""
    advantages = inputs.advantages
    tau = advantages.new_full(advantages.shape, config.tau_neg).masked_fill(
        advantages > 0, config.tau_pos
    )
    return -advantages * 4 / tau * (tau * inputs.log_ratio.expm1()).sigmoid(), {}


def _dppo_loss(inputs: PolicyInputs, config: ActorConfig, divergence: Tensor) -> LossOutput:
    """REINFORCE with a truncated ratio, except where a token has moved too far already."""
    advantages, ratio = inputs.advantages, inputs.log_ratio.detach().exp()
    has_risen_too_far = (ratio > 1) & (divergence > config.clip_ratio_high)
    has_fallen_too_far = (ratio < 1) & (divergence > config.clip_ratio_low)
    is_masked = has_risen_too_far.where(advantages > 0, has_fallen_too_far)
    loss = -advantages * ratio.clamp(max=config.clip_ratio_c) * inputs.log_probs
    metrics = {
        "pg_clipfrac": is_masked,
        "pg_clipfrac_lower": (ratio > config.clip_ratio_c) & ~is_masked,
    }
    return loss.masked_fill(is_masked, 0), metrics


@register_policy_loss("dppo_tv", zero_without_advantage=True, reads=(*CLIP_KEYS, "clip_ratio_c"))
def dppo_tv(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """DPPO with a bound on the change in the sampled token's probability."""
    return _dppo_loss(
        inputs, config, (inputs.log_probs.detach().exp() - inputs.old_log_probs.exp()).abs()
    )


@register_policy_loss("dppo_kl", zero_without_advantage=True, reads=(*CLIP_KEYS, "clip_ratio_c"))
def dppo_kl(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """DPPO with a bound on the KL between two outcomes: the sampled token, and any other."""
    log_probs, old_log_probs = inputs.log_probs.detach(), inputs.old_log_probs
    others, old_others = 1e-8 - log_probs.expm1(), 1e-8 - old_log_probs.expm1()
    kl = (
        old_log_probs.exp() * (old_log_probs - log_probs) + old_others * (old_others / others).log()
    )
    return _dppo_loss(inputs, config, kl)


@register_policy_loss(
    "clip_cov",
    zero_without_advantage=True,
    reads=(
        *CLIP_KEYS,
        "policy_loss.clip_cov_ratio",
        "policy_loss.clip_cov_lb",
        "policy_loss.clip_cov_ub",
    ),
    select=random_within_bounds,
)
def clip_cov(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """PPO's clipped loss without a few of the tokens that lower the entropy most."""
    assert inputs.selected is not None
    loss, _ = ppo_clip(inputs, config)
    return loss.masked_fill(inputs.selected, 0), {"pg_clipfrac": inputs.selected}


@register_policy_loss(
    "kl_cov",
    reads=("policy_loss.kl_cov_ratio", "policy_loss.ppo_kl_coef"),
    select=highest_covariance,
)
def kl_cov(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """The unclipped loss, with a penalty on the tokens that lower the entropy most."""
    assert inputs.selected is not None
    distance = inputs.log_ratio.abs()
    penalty = config.policy_loss.ppo_kl_coef * distance * inputs.selected
    return penalty - inputs.advantages * inputs.log_ratio.exp(), {"ppo_kl": distance}


@register_policy_loss(
    "score_centering",
    zero_without_advantage=True,
    reads=tuple(f"policy_loss.centering_{name}" for name in ("top_k", "ratio_min", "ratio_max")),
)
def score_centering(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """REINFORCE with masked importance weights, minus the mean of that under the engine."""
    assert inputs.sampler_top is not None
    band = config.policy_loss.centering_ratio_min, config.policy_loss.centering_ratio_max
    score, metrics = centered_score(
        inputs.log_probs, inputs.old_log_probs, inputs.sampler_top, *band
    )
    return -inputs.advantages * score, metrics


@register_policy_loss("sdpo", reads=())
def sdpo(inputs: PolicyInputs, config: ActorConfig) -> LossOutput:
    """The divergence from the teacher, weighted by the ratio up to `is_clip` if that is set."""
    assert inputs.divergence is not None
    max_weight = config.self_distillation.is_clip
    weights = inputs.log_ratio.detach().exp().clamp(max=max_weight) if max_weight else 1
    return inputs.divergence * weights, {}
