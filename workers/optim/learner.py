"""A training step's optimizer steps on one rank."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.batch import Batch
from workers.losses.aggregation import Totals
from workers.losses.objectives import Objective
from workers.losses.teacher import Teacher
from workers.models.sharded_model import ShardedModel, with_outputs
from workers.optim.optimizer import Optimizer

POLICY_OUTPUTS = ("old_log_probs", "entropy")
ObjectiveFunction = Callable[[tuple[Tensor, ...], Batch, Totals], Objective]


@dataclass(frozen=True)
class MiniBatch:
    """One rank's part of a mini-batch."""

    micro_batches: list[Batch]
    totals: Totals


@dataclass(frozen=True)
class Schedule:
    """The same on all ranks. Mini-batches are named by their index."""

    rate: float
    order: list[int]
    """One mini-batch for each optimizer step."""
    measured: list[int]
    """Those whose old log-probs are to be found. The first is first in `order`, and its forward pass gives them."""
    seed: int
    """For a loss that draws random numbers, so that a resumed run draws the same."""


@dataclass
class UpdateReport:
    """What a rank saw. The driver adds up the ranks' `shares`, `sums` and `tokens`."""

    shares: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    sums: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    tokens: int = 0
    grad_norms: list[float] = field(default_factory=list)
    computed: list[Batch] = field(default_factory=list)
    """The actor's rows with their old log-probs and entropy, where the update had to compute them."""


class Learner:
    """A model that trains, with its optimizer."""

    def __init__(self, model: ShardedModel, optimizer: Optimizer, objective: ObjectiveFunction) -> None:
        self.teacher: Teacher | None = None
        self.model = model
        self.optimizer = optimizer
        self.version = 0
        """How many optimizer steps have changed the weights."""
        self._objective = objective

    def update(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        torch.manual_seed(schedule.seed + dist.get_rank())
        report = UpdateReport()
        mini_batches = list(mini_batches)
        for later in schedule.measured[1:]:
            found = self.model.infer(mini_batches[later].micro_batches, POLICY_OUTPUTS)
            mini_batches[later] = replace(mini_batches[later], micro_batches=found)
        for number, index in enumerate(schedule.order):
            mini_batch = mini_batches[index]
            parts = self.model.accumulating(mini_batch.micro_batches)
            outputs = [self._backward(micro_batch, mini_batch.totals, report) for micro_batch in parts]
            if schedule.measured and number == 0:
                pairs = zip(mini_batch.micro_batches, outputs, strict=True)
                mini_batches[index] = replace(
                    mini_batch, micro_batches=[with_outputs(*p, POLICY_OUTPUTS) for p in pairs]
                )
            report.grad_norms.append(self.optimizer.step(schedule.rate))
            self.version += math.isfinite(report.grad_norms[-1])
        if self.teacher:
            self.teacher.end_step(student_has_changed=any(map(math.isfinite, report.grad_norms)))
        report.computed = [
            rows.only(*POLICY_OUTPUTS).without_images()
            for index in schedule.measured
            for rows in mini_batches[index].micro_batches
        ]
        # Reading a number waits for the device, so it is done once.
        report.shares, report.sums = ({k: float(v) for k, v in sums.items()} for sums in (report.shares, report.sums))
        return report

    def _backward(self, micro_batch: Batch, totals: Totals, report: UpdateReport) -> tuple[Tensor, ...]:
        outputs = self.model.forward(micro_batch, lesson=self.teacher.lesson(micro_batch) if self.teacher else None)
        if not len(micro_batch):
            outputs[0].sum().backward()
            return tuple(output.detach() for output in outputs)
        objective = self._objective(outputs, micro_batch, totals)
        # FSDP averages over ranks, but the shares of the loss add up.
        (objective.loss * dist.get_world_size()).backward()
        for total, terms in ((report.shares, objective.shares), (report.sums, objective.sums)):
            for name, value in terms.items():
                total[name] += value.detach()
        report.tokens += int(micro_batch.mask.sum())
        return tuple(output.detach() for output in outputs)
