"""A model that trains, on one rank: its backward passes and its optimizer steps.

An update is the optimizer steps that a model takes in one training step. Gradients add up over
any number of `forward_backward` calls until `optim_step`, and metrics until the update ends.

In fp16 the loss is scaled. If the gradient overflows, `optim_step` repeats those calls at a lower
scale, so that no step is skipped and no algorithm has to know.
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
from workers.models.probe import are_finite
from workers.models.sharded_model import CHOICES, ShardedModel, with_outputs
from workers.models.token_model import Outputs
from workers.optim.loss_scale import SMALLEST_SCALE, LossScale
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
    loss_scale: float | None = None
    """In fp16, the scale of the last optimizer step."""
    overflows: int = 0
    """How often a gradient was computed again at a lower scale."""
    fault: str | None = None
    """What was not finite in fp16, if a lower scale could not mend it."""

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
    loss_scale: LossScale | None = None
    version: int = 0
    """It counts the changes of the weights, so that an engine can tell if it holds the newest."""
    report: UpdateReport = field(default_factory=UpdateReport)
    _calls: list[tuple[list[Batch], BackwardOrder]] = field(default_factory=list)
    """With a loss scale, the arguments of each `forward_backward` since the last optimizer step."""

    def forward_backward(self, micro_batches: list[Batch], order: BackwardOrder) -> list[Batch]:
        """Add the gradient of these rows' part of the loss. Return them with the new columns."""
        if self.loss_scale:
            self._calls.append((micro_batches, order))
        outputs = self._accumulate(micro_batches, order)
        # Reading an output waits for the device, so it comes after the last micro-batch.
        return with_outputs(micro_batches, outputs, order.columns)

    def optim_step(self, lr: float, ends_update: bool) -> UpdateReport:
        """Apply the gradient unless it is not finite, and report on the update so far."""
        report = self.report
        self._finish_gradients()
        if self.loss_scale:
            report.fault = self._unscale_gradient(self.loss_scale)
            self._calls.clear()
        report.grad_norms.append(self.optimizer.step(lr))
        if math.isfinite(report.grad_norms[-1]):
            self.version += 1
        report.version = self.version
        if ends_update:
            if self.teacher:
                self.teacher.end_update(any(map(math.isfinite, report.grad_norms)))
            report.non_finite_weight = self.non_finite_weight()
            self.report = UpdateReport()
        return report.on_host()

    def drop_gradient(self) -> None:
        """Forget the calls since the last optimizer step, and the update's metrics."""
        self.optimizer.drop_gradient()
        self._calls.clear()
        self.report = UpdateReport()

    def reset_optimizer(self) -> None:
        """Make the optimizer and the loss scale as they are before the first step."""
        self.optimizer.reset()
        if self.loss_scale:
            self.loss_scale.reset()

    def non_finite_weight(self) -> str | None:
        """Return the name of a trained weight that is NaN, infinite or too large to square."""
        return self.model.non_finite_weight(trainable_only=True)

    def _finish_gradients(self) -> None:
        self.model.finish_gradients()

    def _unscale_gradient(self, scale: LossScale) -> str | None:
        """Lower the scale until the gradient is finite, and unscale it. Return why that failed."""
        outputs: list[Outputs] = []
        # All ranks see one norm, so they repeat the calls together.
        while not self.optimizer.gradient_norm().isfinite():
            if not are_finite(outputs, self.model.device.torch_device):
                return "forward pass gives NaN or infinity"
            if scale.value <= SMALLEST_SCALE:
                return "gradient is NaN or infinite even without loss scaling"
            scale.halve()
            self.report.overflows += 1
            outputs = self._repeat_calls()
        self.optimizer.divide_gradient(scale.value)
        self.report.loss_scale = scale.value
        scale.count_step()
        return None

    def _repeat_calls(self) -> list[Outputs]:
        """Compute this optimizer step's gradient anew. Its metrics are counted already."""
        self.optimizer.drop_gradient()
        counted, self.report = self.report, UpdateReport()
        outputs = [output for call in self._calls for output in self._accumulate(*call)]
        self.report = counted
        self._finish_gradients()
        return outputs

    def _accumulate(self, micro_batches: list[Batch], order: BackwardOrder) -> list[Outputs]:
        return [self._backward(rows, order) for rows in self.model.accumulating(micro_batches)]

    def _backward(self, rows: Batch, order: BackwardOrder) -> Outputs:
        taught = self.teacher.forward(rows) if self.teacher else None
        outputs = self.model.forward(rows, taught, records=CHOICES in order.columns)
        if len(rows):
            if routing := self.model.module.routing:
                self.report.routing += routing.counts()
            loss = order.loss(outputs, rows, order.totals)
            scale = self.loss_scale.value if self.loss_scale else 1
            # FSDP averages over ranks, but the ranks' parts of the loss add up.
            (loss.value * (scale * dist.get_world_size())).backward()
            for name, value in loss.terms.items():
                self.report.loss_terms[name] += value.detach()
            for name, value in loss.token_sums.items():
                self.report.token_sums[name] += value
            self.report.tokens += int(rows.mask.sum())
        else:  # Filler has no gradient, but this rank must take part in the reduction.
            next(iter(outputs.values())).sum().backward()
        return {name: output.detach() for name, output in outputs.items()}
