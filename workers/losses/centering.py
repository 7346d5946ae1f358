"""Score centering (arXiv 2609.20807): a policy gradient without a drift toward the sampler.

Once importance weights are masked, the weighted score no longer has a mean of zero under the
sampler, so even a constant advantage moves the policy. This loss subtracts that mean. It is exact
over the sampler's likeliest tokens, and takes all others to have one ratio.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# The smallest normal number of fp32. A higher floor would move the ratio of two small masses.
TINY = 2.0**-126


class SamplerTop(NamedTuple):
    """Both sides' log-probs of the sampler's likeliest tokens, as [tokens, k]."""

    policy: Tensor
    sampler: Tensor
    """It is padded with minus infinity."""


def centered_score(
    log_probs: Tensor, sampler_log_probs: Tensor, top: SamplerTop, low: float, high: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return what each token's advantage multiplies, and metrics per token.

    A token counts only while the ratio of policy to sampler is between `low` and `high`.
    """

    def is_in_band(policy: Tensor, sampler: Tensor) -> Tensor:
        return (low * sampler <= policy) & (policy <= high * sampler)

    ratio = (log_probs.detach() - sampler_log_probs).exp()
    is_kept = (low <= ratio) & (ratio <= high)
    score = ratio.where(is_kept, 0) * log_probs

    sampler = top.sampler.exp()
    policy = top.policy.detach().exp().where(sampler > 0, 0)
    policy_tail = (1 - policy.sum(-1, keepdim=True)).clamp(min=0)
    sampler_tail = (1 - sampler.sum(-1, keepdim=True)).clamp(min=TINY)
    # The scores of all tokens cancel under the policy, so the tail's is minus that of the top.
    of_tail = policy * is_in_band(policy_tail, sampler_tail)
    weights = policy * is_in_band(policy, sampler) - of_tail
    mean_score = (weights * top.policy).sum(-1)
    return score - mean_score, {"pg_clipfrac": ~is_kept, "sampler_top_mass": sampler.sum(-1)}
