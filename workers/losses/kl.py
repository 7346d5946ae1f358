"""Estimates of the KL from the policy to the reference, from sampled tokens."""

from torch import Tensor


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: str) -> Tensor:
    difference = log_probs - ref_log_probs
    if estimator.endswith("+"):  # Its value, with the gradient of k2, which is unbiased.
        k2 = difference.square() / 2
        return kl_estimate(log_probs, ref_log_probs, estimator.removesuffix("+")).detach() + (k2 - k2.detach())
    if estimator in ("kl", "k1"):
        return difference
    if estimator == "abs":
        return difference.abs()
    if estimator in ("mse", "k2"):
        return difference.square() / 2
    reverse = (-difference).clamp(-20, 20)
    return (reverse.expm1() - reverse).clamp(-10, 10)
