"""A model that trains, on one rank: its backward passes and its optimizer steps.

An update is the optimizer steps that a model takes in one training step. Gradients add up over
any number of `forward_backward` calls until `optim_step`, and metrics until the update ends.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist

from rollout.batch import Batch
from workers.experts.routing import RoutingCounts
from workers.losses.aggregation import Totals
from workers.losses.objectives import LossFunction
from workers.models.sharded_model import CHOICES, ShardedModel, with_outputs
from workers.models.token_model import Outputs
from workers.optim.optimizer import Optimizer
from workers.optim.teacher import Teacher


@dataclass(frozen=True)
class BackwardOrder:
    """What all ranks are told in one `forward_backward`, apart from their rows."""

    loss: LossFunction
    totals: Totals
    columns: dict[str, str]
    """The columns to return, each with the name of the output that it holds."""
    seed: int
    """With it, a loss that draws random numbers gets the same ones in a resumed run."""


@dataclass
class UpdateReport:
    """The metrics of one rank's update. The driver adds up the ranks' terms, sums and tokens."""

    loss_terms: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    token_sums: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    tokens: int = 0
    grad_norms: list[float] = field(default_factory=list)
    routing: RoutingCounts = field(default_factory=RoutingCounts)
    version: int = 0
    non_finite_weight: str | None = None
    """The name of a weight that the update has made NaN, infinite or too large to square."""

    def on_host(self) -> "UpdateReport":
        """Return a copy with plain numbers. This waits for the device."""
        return replace(
            self,
            loss_terms={name: float(value) for name, value in self.loss_terms.items()},
            token_sums={name: float(value) for name, value in self.token_sums.items()},
            routing=self.routing.on_host(),
        )


@dataclass
class Learner:
    """A model that trains, with its optimizer and any teacher."""

    model: ShardedModel
    optimizer: Optimizer
    teacher: Teacher | None = None
    version: int = 0
    """It counts the changes of the weights, so that an engine can tell if it holds the newest."""
    report: UpdateReport = field(default_factory=UpdateReport)

    def forward_backward(self, micro_batches: list[Batch], order: BackwardOrder) -> list[Batch]:
        """Add the gradient of these rows' part of the loss. Return them with the new columns."""
        outputs = [self._backward(rows, order) for rows in self.model.accumulating(micro_batches)]
        # Reading an output waits for the device, so it comes after the last micro-batch.
        return with_outputs(micro_batches, outputs, order.columns)

    def optim_step(self, lr: float, ends_update: bool) -> UpdateReport:
        """Apply the gradient unless it is not finite, and report on the update so far."""
        report = self.report
        self.model.finish_gradients()
        report.grad_norms.append(self.optimizer.step(lr))
        if math.isfinite(report.grad_norms[-1]):
            self.version += 1
        report.version = self.version
        if ends_update:
            if self.teacher:
                self.teacher.end_update(any(map(math.isfinite, report.grad_norms)))
            report.non_finite_weight = self.model.non_finite_weight(trainable_only=True)
            self.report = UpdateReport()
        return report.on_host()

    def _backward(self, rows: Batch, order: BackwardOrder) -> Outputs:
        taught = self.teacher.forward(rows) if self.teacher else None
        outputs = self.model.forward(rows, taught, records=CHOICES in order.columns)
        if len(rows):
            if routing := self.model.module.routing:
                self.report.routing += routing.counts()
            loss = order.loss(outputs, rows, order.totals)
            # FSDP averages over ranks, but the ranks' parts of the loss add up.
            (loss.value * dist.get_world_size()).backward()
            for name, value in loss.terms.items():
                self.report.loss_terms[name] += value.detach()
            for name, value in loss.token_sums.items():
                self.report.token_sums[name] += value
            self.report.tokens += int(rows.mask.sum())
        else:  # Filler has no gradient, but this rank must take part in the reduction.
            next(iter(outputs.values())).sum().backward()
        return {name: output.detach() for name, output in outputs.items()}
