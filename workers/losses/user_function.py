"""A session's loss that the user has written, as a function of one row.

It always runs on the CPU, and apart from the model's graph. So it does the same on the driver as
on a worker, and no mistake in it can stop one rank in the middle of a backward pass.
"""

import inspect
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from config.errors import UserError, first_line, suggestion
from config.log import log
from rollout.batch import Batch
from workers.losses.aggregation import Totals
from workers.losses.objectives import Loss

ENTROPY = "entropy"


@dataclass(frozen=True)
class UserLoss:
    """A function that is called as `function(log_probs, **named)` for each row."""

    pickled: bytes
    """The function and its options. A worker that cannot load them fails only this loss."""
    columns: tuple[str, ...]
    reads: tuple[str, ...]
    """The model's outputs that it names, beside the log-probs of what is scored."""

    @staticmethod
    def of(function: Callable[..., Any], options: Mapping[str, Any], batch: Batch) -> "UserLoss":
        """Match the function's parameters with the batch's columns and the options."""
        if both := sorted({*options} & {*batch.extras, ENTROPY}):
            raise UserError(f"{both[0]} is both a column and an option of the loss. Rename one.")
        named = _named_parameters(function, [*batch.extras, *options])
        if unknown := [name for name in options if name not in named]:
            raise UserError(
                f"The loss has no parameter for the option {unknown[0]}."
                f"{suggestion(unknown[0], named)} Add one, or leave the option out."
            )
        try:
            pickled = cloudpickle.dumps((function, dict(options)))
        except Exception as error:
            raise UserError(
                f"The loss cannot be sent to the workers: {first_line(error)}. Let it refer only "
                "to plain values."
            ) from None
        columns = tuple(name for name in batch.extras if name in named)
        return UserLoss(pickled, columns, (ENTROPY,) if ENTROPY in named else ())

    def total(self, outputs: Mapping[str, Tensor], batch: Batch) -> Tensor:
        """Return the sum over the rows, or raise a `UserError` with the function's traceback."""
        return self._with_gradients(self._inputs(outputs, batch), batch)[0]

    def __call__(self, outputs: dict[str, Tensor], batch: Batch, totals: Totals) -> Loss:
        inputs = self._inputs(outputs, batch)
        try:
            value, gradients = self._with_gradients(inputs, batch)
        except UserError as error:
            # The driver raises the same error. This is for one that only a worker has.
            log.info("The loss has failed on a worker: %s", str(error).splitlines()[-1])
            value = torch.tensor(torch.nan)
            gradients = [torch.full_like(own, torch.nan) for own in inputs]
        products = [
            own * slope.to(own.device) for own, slope in zip(inputs, gradients, strict=True)
        ]
        linear = torch.stack([product.sum() for product in products]).sum()
        value = value.to(linear.device)
        return Loss(value + (linear - linear.detach()), {"loss": value})

    def _inputs(self, outputs: Mapping[str, Tensor], batch: Batch) -> list[Tensor]:
        """Return the log-probs of what is scored, and then the outputs that it `reads`."""
        log_probs = (
            outputs["log_probs"] if batch.listed_ids is None else _at_targets(outputs, batch)
        )
        return [log_probs, *(outputs[name] for name in self.reads)]

    def _with_gradients(self, inputs: list[Tensor], batch: Batch) -> tuple[Tensor, list[Tensor]]:
        leaves = [own.detach().cpu().requires_grad_() for own in inputs]
        try:
            with torch.enable_grad():
                total = torch.stack(list(self._row_losses(leaves, batch))).sum()
            gradients = [torch.zeros_like(leaf) for leaf in leaves]
            if total.requires_grad:
                gradients = [*torch.autograd.grad(total, leaves, materialize_grads=True)]
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise UserError(f"The loss has failed:\n{_own_traceback(error)}") from None
        return total.detach(), gradients

    def _row_losses(self, inputs: list[Tensor], batch: Batch) -> Iterator[Tensor]:
        function, options = pickle.loads(self.pickled)
        by_row = zip(*(own.split(batch.lengths.tolist()) for own in inputs), strict=True)
        masks = batch.split(batch.mask)
        for row, (log_probs, *others) in enumerate(by_row):
            named = {name: torch.tensor(batch.extras[name][row]) for name in self.columns}
            named |= dict(zip(self.reads, others, strict=True))
            result = function(log_probs.clone(), **named, **options)
            yield _summed(result, torch.tensor(masks[row]))


def _at_targets(outputs: Mapping[str, Tensor], batch: Batch) -> Tensor:
    listed = outputs["listed_log_probs"]
    return listed[:, 0] if batch.extras["targets"][0].ndim == 1 else listed


def _named_parameters(function: Callable[..., Any], offered: list[str]) -> list[str]:
    """Return the names that a function takes after the log-probs.

    Refuse one that is not offered.
    """
    # A module's own signature says nothing about that of its `forward`.
    called = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        first, *others = inspect.signature(called).parameters.values()
    except (TypeError, ValueError):
        first, others = None, []
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        raise UserError("The loss must take a row's log-probs. Write it as loss(log_probs, ...).")
    named = []
    for parameter in others:
        if parameter.kind is parameter.VAR_KEYWORD:
            named += offered
        elif parameter.name in (*offered, ENTROPY):
            named.append(parameter.name)
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL:
            raise UserError(
                f"The loss takes {parameter.name}, but the rows have no such column."
                f"{suggestion(parameter.name, offered)} Give each row one."
            )
    return named


def _summed(result: Any, mask: Tensor) -> Tensor:
    """Return a row's loss as one number, without the tokens that are not scored."""
    if isinstance(result, int | float) and result == 0:  # This is how a function skips a row.
        return torch.zeros(())
    if not isinstance(result, Tensor):
        raise UserError(
            f"The loss has returned a {type(result).__name__}, which has no gradient. Return a "
            "tensor that is computed from log_probs."
        )
    if result.dim() and len(result) == len(mask):
        return result[mask].sum().float()
    if result.numel() == 1:
        return result.sum().float()
    raise UserError(
        f"The loss has returned the shape {tuple(result.shape)} for a row of {len(mask)} tokens. "
        "Return one number, or one for each token."
    )


def _own_traceback(error: BaseException) -> str:
    """Format an exception without the frames of this file."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if frame.filename != __file__]
    return "".join(summary.format()).rstrip()
