"""The losses: what a model minimises on one micro-batch, given its named outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from config.schema import ActorConfig, CriticConfig, RolloutCorrectionConfig
from rollout.batch import Array, Batch
from rollout.transfer import to_device
from workers.losses.aggregation import Rows, Totals, aggregate
from workers.losses.centering import SamplerTop
from workers.losses.correction import importance_weights
from workers.losses.kl import kl_estimate
from workers.losses.policy import PolicyInputs, chosen_loss


@dataclass(frozen=True)
class Loss:
    """The loss of one micro-batch, with its metrics."""

    value: Tensor
    terms: dict[str, Tensor] = field(default_factory=dict)
    """These metrics add up over micro-batches as the loss does."""
    token_sums: dict[str, Tensor] = field(default_factory=dict)
    """These metrics are summed over trained tokens, to be divided by the number of tokens that were
    computed."""


LossFunction = Callable[[dict[str, Tensor], Batch, Totals], Loss]


def actor_loss(
    outputs: dict[str, Tensor],
    batch: Batch,
    totals: Totals,
    config: ActorConfig,
    correction: RolloutCorrectionConfig,
) -> Loss:
    """Return the configured policy loss, with the entropy bonus and the KL loss."""
    log_probs = outputs["log_probs"]
    rows = Rows(batch, log_probs.device)
    policy_loss = chosen_loss(config, correction)

    def reduce(per_token: Tensor, mode: str | None = None) -> Tensor:
        return aggregate(
            per_token, rows, totals, mode or config.loss_agg_mode, config.loss_scale_factor
        )

    if config.policy_loss.centers_scores:
        old_log_probs, weights = like(log_probs, batch.sampler_log_probs), None
    else:
        old_log_probs, weights = old_policy(log_probs, batch, rows, correction)
    needs_reference = policy_loss.needs_ref_log_probs
    inputs = PolicyInputs(
        log_probs,
        old_log_probs,
        advantages=like(log_probs, batch.advantages),
        rows=rows,
        divergence=outputs.get("divergence"),
        selected=None if batch.selected is None else to_device(batch.selected, log_probs.device),
        entropy=outputs["entropy"] if policy_loss.needs_entropy else None,
        ref_log_probs=like(log_probs, batch.ref_log_probs) if needs_reference else None,
        columns={name: like(log_probs, batch.per_token(name)) for name in policy_loss.columns},
        sampler_top=sampler_top(outputs, batch) if config.policy_loss.centers_scores else None,
    )
    per_token, metrics = policy_loss.function(inputs, config)
    if weights is not None:
        if policy_loss.per_response:  # Each token takes the geometric mean of its row's weights.
            weights = rows.spread(rows.mean((weights + 1e-10).log()).exp())
        per_token = per_token * weights
    loss = reduce(per_token, policy_loss.aggregation)
    terms = {"pg_loss": loss}
    if config.entropy_coeff:
        loss = loss - config.entropy_coeff * reduce(outputs["entropy"])
    if config.use_kl_loss:
        terms["kl_loss"] = reduce(
            kl_estimate(log_probs, like(log_probs, batch.ref_log_probs), config.kl_loss_type)
        )
        loss = loss + config.kl_loss_coef * terms["kl_loss"]
    return Loss(
        loss, terms, token_sums({"ppo_kl": -inputs.log_ratio, **metrics}, rows, log_probs.dtype)
    )


def old_policy(
    log_probs: Tensor, batch: Batch, rows: Rows, correction: RolloutCorrectionConfig
) -> tuple[Tensor, Tensor | None]:
    """Return the log-probs that the ratio starts from, and any importance weights."""
    # Before the step's first update, the old policy is the present one.
    present = batch.old_log_probs is None or correction.bypass_mode
    trainer = log_probs.detach() if present else like(log_probs, batch.old_log_probs)
    weights = None
    if batch.importance_weights is not None:
        weights = like(log_probs, batch.importance_weights)
    elif correction.uses_importance_weights:
        weights = importance_weights(
            trainer - like(log_probs, batch.sampler_log_probs), rows, correction
        )
    return like(log_probs, batch.sampler_log_probs) if correction.bypass_mode else trainer, weights


def sampler_top(outputs: Mapping[str, Tensor], batch: Batch) -> SamplerTop:
    policy = outputs["log_probs_at_sampler_top"]
    return SamplerTop(policy, like(policy, batch.sampler_top_log_probs))


def supervised_loss(
    outputs: dict[str, Tensor], batch: Batch, totals: Totals, config: ActorConfig
) -> Loss:
    """Return the negative log-likelihood of the trained tokens."""
    log_probs = outputs["log_probs"]
    loss = aggregate(
        -log_probs,
        Rows(batch, log_probs.device),
        totals,
        config.loss_agg_mode,
        config.loss_scale_factor,
    )
    return Loss(loss, {"loss": loss})


def critic_loss(
    outputs: dict[str, Tensor], batch: Batch, totals: Totals, config: CriticConfig
) -> Loss:
    """Return PPO's clipped value loss."""
    values = outputs["values"]
    rows = Rows(batch, values.device)
    old_values, returns = like(values, batch.values), like(values, batch.returns)
    clipped_values = values.clamp(
        old_values - config.cliprange_value, old_values + config.cliprange_value
    )
    plain, clipped = (values - returns).square(), (clipped_values - returns).square()
    loss = aggregate(
        torch.maximum(plain, clipped) / 2,
        rows,
        totals,
        config.loss_agg_mode,
        config.loss_scale_factor,
    )
    sums = token_sums({"vf_clipfrac": clipped > plain, "vpred_mean": values}, rows, values.dtype)
    return Loss(loss, {"vf_loss": loss}, sums)


def like(model_output: Tensor, column: Array) -> Tensor:
    return to_device(column, model_output.device, model_output.dtype)


def token_sums(metrics: dict[str, Tensor], rows: Rows, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: rows.sum(value.detach().to(dtype)).sum() for name, value in metrics.items()}
