"""A wrapper with which a loss that raises fails its call, and not the worker group."""

import traceback

import torch
from torch import Tensor

from config.errors import UserError
from rollout.batch import Batch
from single_controller.base.errors import is_out_of_memory
from workers.losses.aggregation import Totals
from workers.losses.objectives import Loss, LossFunction


class GuardedLoss:
    """A loss that has no gradient where it raises, so that its rank keeps in step with the others.

    The loss's own backward pass ends at the model's outputs, since it can raise too.
    """

    def __init__(self, loss: LossFunction) -> None:
        self.failure: str | None = None
        self._loss = loss

    def __call__(self, outputs: dict[str, Tensor], rows: Batch, totals: Totals) -> Loss:
        leaves = {
            name: output.detach().requires_grad_(output.requires_grad)
            for name, output in outputs.items()
        }
        without_gradient = outputs["log_probs"][:0].sum()
        try:
            self._loss(leaves, rows, totals).value.backward()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.failure = self.failure or _described(error)
            return Loss(without_gradient)
        # This sum is not the loss, but has its gradient.
        surrogate = without_gradient
        for name, output in outputs.items():
            if (gradient := leaves[name].grad) is not None:
                surrogate = surrogate + torch.sum(output * gradient)
        return Loss(surrogate)


def _described(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    return f"The loss has raised an exception:\n{''.join(traceback.format_exception(error))}"
