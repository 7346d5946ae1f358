"""The policy losses. Each sees whole rows as flat tensors, and returns a loss per token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from config.schema import ActorConfig, Aggregation
from workers.reducer import Rows


@dataclass(frozen=True)
class PolicyInputs:
    log_probs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    rows: Rows

    @property
    def log_ratio(self) -> Tensor:
        return (self.log_probs - self.old_log_probs).clamp(-20, 20)


Terms = tuple[Tensor, dict[str, Tensor]]
"""The loss per token, and metrics per token by name."""
LossFunction = Callable[[PolicyInputs, ActorConfig], Terms]


@dataclass(frozen=True)
class PolicyLoss:
    function: LossFunction
    zero_without_advantage: bool
    """Whether a row whose advantages are all zero has no gradient, so that it can be left out."""
    aggregation: Aggregation | None


POLICY_LOSSES: dict[str, PolicyLoss] = {}


def register_policy_loss(
    name: str, *, zero_without_advantage: bool = False, aggregation: Aggregation | None = None
) -> Callable[[LossFunction], LossFunction]:
    def register(function: LossFunction) -> LossFunction:
        POLICY_LOSSES[name] = PolicyLoss(function, zero_without_advantage, aggregation)
        return function

    return register


def _clipped(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic loss, and where the clip was the worse of the two."""
    free = -advantages * ratio
    bounded = -advantages * ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    return torch.maximum(free, bounded), bounded > free


@register_policy_loss("vanilla", zero_without_advantage=True)
def vanilla(inputs: PolicyInputs, config: ActorConfig) -> Terms:
    loss, clipped = _clipped(inputs.log_ratio.exp(), inputs.advantages, config)
    ceiling = -inputs.advantages * config.clip_ratio_c
    capped = (inputs.advantages < 0) & (loss > ceiling)
    return ceiling.where(capped, loss), {"pg_clipfrac": clipped, "pg_clipfrac_lower": capped}
