"""What actor and critic minimise on one micro-batch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from config.schema import ActorConfig, CriticConfig
from rollout.batch import Array, Batch
from workers.kl import kl_estimate
from workers.policy_losses import POLICY_LOSSES, PolicyInputs
from workers.reducer import Rows, Totals, aggregate


@dataclass(frozen=True)
class Objective:
    loss: Tensor
    shares: dict[str, Tensor] = field(default_factory=dict)
    """Metrics that add up over micro-batches as the loss does."""
    sums: dict[str, Tensor] = field(default_factory=dict)
    """Metrics summed over trained tokens, to be divided by the number of tokens that were computed."""


def actor_objective(outputs: tuple[Tensor, ...], batch: Batch, totals: Totals, config: ActorConfig) -> Objective:
    log_probs, entropy = outputs
    rows = Rows(batch, log_probs.device)
    policy_loss = POLICY_LOSSES[config.policy_loss.loss_mode]

    def reduce(per_token: Tensor, mode: str | None = None) -> Tensor:
        return aggregate(per_token, rows, totals, mode or config.loss_agg_mode, config.loss_scale_factor)

    # Before the step's first update, the old policy is the present one.
    old_log_probs = log_probs.detach() if batch.old_log_probs is None else _like(log_probs, batch.old_log_probs)
    inputs = PolicyInputs(log_probs, old_log_probs, _like(log_probs, batch.advantages), rows)
    per_token, metrics = policy_loss.function(inputs, config)
    loss = reduce(per_token, policy_loss.aggregation)
    shares = {"pg_loss": loss}
    if config.entropy_coeff:
        loss = loss - config.entropy_coeff * reduce(entropy)
    if config.use_kl_loss:
        shares["kl_loss"] = reduce(kl_estimate(log_probs, _like(log_probs, batch.ref_log_probs), config.kl_loss_type))
        loss = loss + config.kl_loss_coef * shares["kl_loss"]
    return Objective(loss, shares, _token_sums({"ppo_kl": -inputs.log_ratio, **metrics}, rows, log_probs.dtype))


def critic_objective(outputs: tuple[Tensor, ...], batch: Batch, totals: Totals, config: CriticConfig) -> Objective:
    [values] = outputs
    rows = Rows(batch, values.device)
    old_values, returns = _like(values, batch.values), _like(values, batch.returns)
    free = (values - returns).square()
    bounded = (
        values.clamp(old_values - config.cliprange_value, old_values + config.cliprange_value) - returns
    ).square()
    loss = aggregate(torch.maximum(free, bounded) / 2, rows, totals, config.loss_agg_mode, config.loss_scale_factor)
    sums = _token_sums({"vf_clipfrac": bounded > free, "vpred_mean": values}, rows, values.dtype)
    return Objective(loss, {"vf_loss": loss}, sums)


def _like(model_output: Tensor, column: Array) -> Tensor:
    return torch.tensor(column, dtype=model_output.dtype, device=model_output.device)


def _token_sums(metrics: dict[str, Tensor], rows: Rows, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: rows.sum(value.detach().to(dtype)).sum() for name, value in metrics.items()}
