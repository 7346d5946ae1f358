"""Estimate the policy's KL divergence from the reference, on the sampled tokens alone."""

from torch import Tensor


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: str) -> Tensor:
    """Return a per-token KL estimate: k1 (`kl`), `abs`, k2 (`mse`), or else k3 (`low_var_kl`).

    A name that ends in "+" keeps its estimator's value but takes the gradient of k2, which is
    unbiased.
    """
    log_ratio = log_probs - ref_log_probs
    if estimator.endswith("+"):
        k2 = log_ratio.square() / 2
        return kl_estimate(log_probs, ref_log_probs, estimator.removesuffix("+")).detach() + (
            k2 - k2.detach()
        )
    if estimator in ("kl", "k1"):
        return log_ratio
    if estimator == "abs":
        return log_ratio.abs()
    if estimator in ("mse", "k2"):
        return log_ratio.square() / 2
    reverse_log_ratio = (-log_ratio).clamp(-20, 20)
    return (reverse_log_ratio.expm1() - reverse_log_ratio).clamp(-10, 10)
