"""The optimizer steps of one training step, on one rank."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from rollout.batch import Batch
from workers.batching.prefix_tree import PrefixTree
from workers.experts.routing import RoutingCounts
from workers.losses.aggregation import MiniBatchTotals
from workers.losses.objectives import ObjectiveFunction
from workers.models.sharded_model import ShardedModel, with_outputs
from workers.models.token_model import Outputs
from workers.optim.optimizer import Optimizer
from workers.optim.teacher import Teacher

# These columns of a batch hold these outputs of the actor, as it was before the step's first
# update.
POLICY_COLUMNS = {"old_log_probs": "log_probs", "entropy": "entropy"}


@dataclass(frozen=True)
class MiniBatch:
    """One rank's micro-batches of a mini-batch, with the loss denominators of the mini-batch on all
    ranks."""

    micro_batches: list[Batch]
    totals: MiniBatchTotals


@dataclass(frozen=True)
class Schedule:
    """The optimizer steps of an update, which are the same on all ranks.

    It names mini-batches by their index.
    """

    learning_rate: float
    order: list[int]
    """It has one mini-batch for each optimizer step."""
    measured: list[int]
    """The update finds the old log-probs of these. The first is also first in `order`, so it needs
    no extra pass."""
    seed: int
    """A loss that draws random numbers gets the same ones in a resumed run."""


@dataclass
class UpdateReport:
    """The metrics of one rank's update.

    The driver adds up the ranks' terms, sums and counts of tokens.
    """

    loss_terms: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    token_sums: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    tokens: int = 0
    grad_norms: list[float] = field(default_factory=list)
    measured: list[Batch] = field(default_factory=list)
    """These are the rows of `Schedule.measured`, with their `POLICY_COLUMNS`."""
    non_finite_weight: str | None = None
    """The name of a weight that the update has made NaN, infinite or too large to square."""
    version: int = 0
    packed_tokens: int = 0
    """The tokens of its rows, with each shared prefix counted once."""
    routing: RoutingCounts = field(default_factory=RoutingCounts)


@dataclass
class Learner:
    """A model that trains, with its optimizer, its objective and any teacher."""

    model: ShardedModel
    optimizer: Optimizer
    objective: ObjectiveFunction
    teacher: Teacher | None = None
    version: int = 0
    """It counts the changes of the weights, so that an engine can tell whether it holds the
    newest."""

    def update(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        """Take one optimizer step for each mini-batch in the schedule's order."""
        torch.manual_seed(schedule.seed + dist.get_rank())
        report = UpdateReport()
        mini_batches = list(mini_batches)
        trees = (
            PrefixTree(rows)
            for mini_batch in mini_batches
            for rows in mini_batch.micro_batches
            if len(rows)
        )
        report.packed_tokens = sum(tree.length + tree.branch_count for tree in trees)
        for index in schedule.measured[1:]:
            measured = self.model.infer(mini_batches[index].micro_batches, POLICY_COLUMNS)
            mini_batches[index] = replace(mini_batches[index], micro_batches=measured)
        for number, index in enumerate(schedule.order):
            micro_batches, totals = mini_batches[index].micro_batches, mini_batches[index].totals
            measures = bool(schedule.measured) and number == 0
            records = measures and self.model.records_choices
            outputs = [
                self._backward(rows, totals, report, records)
                for rows in self.model.accumulating(micro_batches)
            ]
            if measures:
                measured = [
                    with_outputs(*pair, POLICY_COLUMNS)
                    for pair in zip(micro_batches, outputs, strict=True)
                ]
                mini_batches[index] = MiniBatch(measured, totals)
            grad_norm = self.optimizer.step(schedule.learning_rate)
            report.grad_norms.append(grad_norm)
            if math.isfinite(grad_norm):
                self.version += 1
        if self.teacher:
            self.teacher.end_step(student_has_changed=any(map(math.isfinite, report.grad_norms)))
        for index in schedule.measured:
            report.measured += [
                rows.only(*POLICY_COLUMNS).without_images().without_kept_sets()
                for rows in mini_batches[index].micro_batches
            ]
        report.non_finite_weight = self.model.non_finite_weight(trainable_only=True)
        report.version = self.version
        # Reading a number waits for the device, so it is done once.
        report.loss_terms = {name: float(value) for name, value in report.loss_terms.items()}
        report.token_sums = {name: float(value) for name, value in report.token_sums.items()}
        report.routing = report.routing.on_host()
        return report

    def _backward(
        self,
        micro_batch: Batch,
        totals: MiniBatchTotals,
        report: UpdateReport,
        records: bool = False,
    ) -> Outputs:
        outputs = self.model.forward(
            micro_batch, self.teacher.forward(micro_batch) if self.teacher else None, records
        )
        if len(micro_batch):
            if routing := self.model.module.routing:
                report.routing += routing.counts()
            objective = self.objective(outputs, micro_batch, totals)
            # FSDP averages over ranks, but the ranks' parts of the loss add up.
            (objective.loss * dist.get_world_size()).backward()
            for name, value in objective.loss_terms.items():
                report.loss_terms[name] += value.detach()
            for name, value in objective.token_sums.items():
                report.token_sums[name] += value
            report.tokens += int(micro_batch.mask.sum())
        else:  # Filler has no gradient, but this rank must take part in the reduction.
            next(iter(outputs.values())).sum().backward()
        return {name: output.detach() for name, output in outputs.items()}
