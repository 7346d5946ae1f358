"""Add a weight's gradient to that of the earlier micro-batches in place."""

import torch
from torch import Tensor


def running_gradient(weight: Tensor) -> Tensor | None:
    """Return the sum of the earlier micro-batches' gradients, if the weight holds it in fp32.

    FSDP leaves it there when it computes in fp32, and reduces once for a mini-batch.
    """
    return weight.grad if weight.is_leaf and weight.dtype == torch.float32 else None


def linear_gradient(weight: Tensor, grad_output: Tensor, inputs: Tensor) -> Tensor | None:
    """Return a linear layer's weight gradient for autograd, or add it here and return None."""
    left, right = grad_output.flatten(0, -2).T, inputs.flatten(0, -2)
    if (total := running_gradient(weight)) is None:
        return left @ right
    total.addmm_(left, right)
    return None
