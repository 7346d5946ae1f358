"""A training step's optimizer steps on one rank."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rollout.batch import Batch
from workers.objectives import Objective
from workers.optimizer import Optimizer
from workers.reducer import Totals
from workers.sharded_model import ShardedModel, with_outputs

POLICY_OUTPUTS = ("old_log_probs", "entropy")
ObjectiveFunction = Callable[[tuple[Tensor, ...], Batch, Totals], Objective]


@dataclass(frozen=True)
class MiniBatch:
    """One rank's part of a mini-batch."""

    micro_batches: list[Batch]
    totals: Totals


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

    def __init__(self, model: ShardedModel, optimizer: Optimizer, objective: ObjectiveFunction, epochs: int) -> None:
        self.model = model
        self.optimizer = optimizer
        self.version = 0
        """How many optimizer steps have changed the weights."""
        self._objective = objective
        self._epochs = epochs

    def update(self, mini_batches: list[MiniBatch], rate: float, find_old_log_probs: bool = False) -> UpdateReport:
        """With `find_old_log_probs`, the first mini-batch gets them for free from its first forward pass."""
        report = UpdateReport()
        mini_batches = list(mini_batches)
        if find_old_log_probs:
            mini_batches[1:] = [
                replace(later, micro_batches=self.model.infer(later.micro_batches, POLICY_OUTPUTS))
                for later in mini_batches[1:]
            ]
        for number in range(self._epochs * len(mini_batches)):
            mini_batch = mini_batches[number % len(mini_batches)]
            outputs = [
                self._backward(micro_batch, mini_batch.totals, report) for micro_batch in mini_batch.micro_batches
            ]
            if find_old_log_probs and number == 0:
                pairs = zip(mini_batch.micro_batches, outputs, strict=True)
                mini_batches[0] = replace(mini_batch, micro_batches=[with_outputs(*p, POLICY_OUTPUTS) for p in pairs])
            report.grad_norms.append(self.optimizer.step(rate))
            self.version += math.isfinite(report.grad_norms[-1])
        if find_old_log_probs:
            report.computed = [rows.only(*POLICY_OUTPUTS) for part in mini_batches for rows in part.micro_batches]
        # Reading a number waits for the device, so it is done once.
        report.shares, report.sums = ({k: float(v) for k, v in sums.items()} for sums in (report.shares, report.sums))
        return report

    def _backward(self, micro_batch: Batch, totals: Totals, report: UpdateReport) -> tuple[Tensor, ...]:
        outputs = self.model.forward(micro_batch)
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
