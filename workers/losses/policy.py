"""The policy losses. Each sees whole rows as flat tensors, and returns a loss per token.

They use methods of tensors alone, so that a launch line can be checked against their names without importing torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from config.schema import ActorConfig, Aggregation, RolloutCorrectionConfig

if TYPE_CHECKING:
    from torch import Tensor

    from workers.losses.aggregation import Rows

    StopPolicy = tuple[Tensor, dict[str, Tensor]]
    """The loss per token, and metrics per token by name."""
    LossFunction = Callable[["PolicyInputs", ActorConfig], StopPolicy]

CLIP = ("clip_ratio", "clip_ratio_low", "clip_ratio_high")


@dataclass(frozen=True)
class PolicyInputs:
    log_probs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    rows: Rows
    divergence: Tensor | None = None
    """From the teacher, where there is one."""

    @property
    def log_ratio(self) -> Tensor:
        return (self.log_probs - self.old_log_probs).clamp(-20, 20)


@dataclass(frozen=True)
class PolicyLoss:
    function: LossFunction
    zero_without_advantage: bool = False
    """Whether a row whose advantages are all zero has no gradient, so that it can be left out."""
    aggregation: Aggregation | None = None
    """Where it cannot follow loss_agg_mode."""
    per_response: bool = False
    """Whether it is one number per row, which takes the geometric mean of the row's importance weights."""
    reads: tuple[str, ...] | None = None
    """The actor's settings that it reads. None is any."""


POLICY_LOSSES: dict[str, PolicyLoss] = {}


def register_policy_loss(name: str, **traits: Any) -> Callable[[LossFunction], LossFunction]:
    """`traits` are the fields of `PolicyLoss`."""

    def register(function: LossFunction) -> LossFunction:
        POLICY_LOSSES[name] = PolicyLoss(function, **traits)
        return function

    return register


def chosen_loss(config: ActorConfig, correction: RolloutCorrectionConfig) -> PolicyLoss:
    in_bypass = {"ppo_clip": "vanilla", "reinforce": "gpg"}[correction.loss_type]
    return POLICY_LOSSES[in_bypass if correction.bypass_mode else config.policy_loss.loss_mode]


def _bounded(ratio: Tensor, config: ActorConfig) -> Tensor:
    return ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)


def _clipped(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic loss, and where the clip was the worse of the two."""
    free, bounded = -advantages * ratio, -advantages * _bounded(ratio, config)
    return free.maximum(bounded), bounded > free


@register_policy_loss("vanilla", zero_without_advantage=True, reads=(*CLIP, "clip_ratio_c"))
def vanilla(inputs: PolicyInputs, config: ActorConfig) -> StopPolicy:
    loss, clipped = _clipped(inputs.log_ratio.exp(), inputs.advantages, config)
    ceiling = -inputs.advantages * config.clip_ratio_c
    capped = (inputs.advantages < 0) & (loss > ceiling)
    return ceiling.where(capped, loss), {"pg_clipfrac": clipped, "pg_clipfrac_lower": capped}


@register_policy_loss("gspo", zero_without_advantage=True, aggregation="seq-mean-token-mean", reads=CLIP)
def gspo(inputs: PolicyInputs, config: ActorConfig) -> StopPolicy:
    """The ratio has the value of the whole response's, and the gradient of its own token's."""
    rows, change = inputs.rows, inputs.log_probs - inputs.old_log_probs
    log_ratio = rows.spread(rows.mean(change)).detach() + (change - change.detach())
    loss, clipped = _clipped(log_ratio.clamp(max=10).exp(), inputs.advantages, config)
    return loss, {"pg_clipfrac": clipped, "ppo_kl": -change}


@register_policy_loss("cispo", zero_without_advantage=True, reads=CLIP)
def cispo(inputs: PolicyInputs, config: ActorConfig) -> StopPolicy:
    ratio = inputs.log_ratio.detach().exp()
    bounded = _bounded(ratio, config)
    return -bounded * inputs.advantages * inputs.log_probs, {"pg_clipfrac": bounded != ratio}


@register_policy_loss(
    "geo_mean", zero_without_advantage=True, aggregation="seq-mean-token-mean", per_response=True, reads=CLIP
)
def geo_mean(inputs: PolicyInputs, config: ActorConfig) -> StopPolicy:
    rows, sign, change = inputs.rows, inputs.advantages.sign(), inputs.log_probs - inputs.old_log_probs
    bounded = change.clamp(-config.clip_ratio_low, config.clip_ratio_high)
    pessimistic = sign * (sign * change).minimum(sign * bounded)
    loss = -rows.mean(inputs.advantages) * rows.mean(pessimistic).exp()
    beyond = change != bounded
    return rows.spread(loss), {
        "pg_clipfrac": beyond & (sign > 0),
        "pg_clipfrac_lower": beyond & (sign < 0),
        "ppo_kl": -change,
    }


@register_policy_loss("gpg", zero_without_advantage=True, reads=())
def gpg(inputs: PolicyInputs, config: ActorConfig) -> StopPolicy:
    return -inputs.advantages * inputs.log_probs, {}


@register_policy_loss(
    "sapo", zero_without_advantage=True, aggregation="seq-mean-token-mean", reads=("tau_pos", "tau_neg")
)
def sapo(inputs: PolicyInputs, config: ActorConfig) -> StopPolicy:
    advantages = inputs.advantages
    tau = advantages.new_full(advantages.shape, config.tau_neg).masked_fill(advantages > 0, config.tau_pos)
    return -advantages * 4 / tau * (tau * inputs.log_ratio.expm1()).sigmoid(), {}


@register_policy_loss("sdpo", reads=())
def sdpo(inputs: PolicyInputs, config: ActorConfig) -> StopPolicy:
    assert inputs.divergence is not None
    cap = config.self_distillation.is_clip
    return inputs.divergence * (inputs.log_ratio.detach().exp().clamp(max=cap) if cap else 1), {}
