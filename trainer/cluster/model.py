"""`Model`, the driver's handle on one model. Batches go in, and columns and metrics come out.

- The gradient does not depend on how rows are split over calls, ranks or micro-batches, since
  the caller fixes the loss's denominators.
- An update is the optimizer steps of one training step. From its first `forward_backward` to its
  last `optim_step`, the model and its optimizer stay on the device.
- Each method calls the one of the same name on every rank: see `TrainingWorker`.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError
from rollout.batch import Array, Batch, inputs_of
from rollout.episodes import request_seed
from single_controller.base.group import WorkerGroup
from trainer.cluster.micro_batches import MicroBatchPlanner
from trainer.cluster.update_metrics import Pass, UpdateTally
from trainer.cluster.worker_calls import diverged, require_finite, showing_progress, worker_status
from trainer.monitoring.metrics import Metrics
from workers.losses.aggregation import Totals
from workers.losses.objectives import LossFunction
from workers.models.info import ModelInfo
from workers.optim.learner import BackwardOrder
from workers.roles import Role


class Model:
    """One model on all ranks of a worker group. It knows no loss and no algorithm.

    Keywords such as `ref_log_probs="log_probs"` name a column of the batch, and the output that it
    is to hold. A language model has `log_probs`, `entropy` and, if it replays its routing,
    `routed_experts`. Any other model has `values`.
    """

    def __init__(
        self, name: str, role: Role, info: ModelInfo, group: WorkerGroup, planner: MicroBatchPlanner
    ) -> None:
        self.name = name
        self.role = role
        self.info = info
        self.peak_flops = group.world_size * info.device_flops
        """The measured speed of all its devices together."""
        self.version = 0
        """The version of the weights, which counts the optimizer steps that have changed them."""
        self.updates = 0
        """The number of updates that have begun."""
        self.update: UpdateTally | None = None
        self._group = group
        self._planner = planner
        self._has_gradient = False
        self._trial_row: Batch | None = None
        """A row that it has trained on since `require_sound`."""

    def forward(self, batch: Batch, **columns: str) -> Batch:
        """Return the batch with new columns, which have a value for each response token."""
        work = self.plan(self.inputs(batch, columns), is_update=self.update is not None)
        with showing_progress(self._group, f"{self.name} forward", sum(map(len, work))):
            answers = self._group.forward(work, *self.for_all_ranks(self.name, columns))
        return self.joined(batch, answers, columns)

    def forward_backward(
        self, batch: Batch, loss: LossFunction, totals: Totals | None = None, **columns: str
    ) -> Pass:
        """Add the gradient of the loss on these rows to that of the calls since `optim_step`.

        `totals` are the loss's denominators. Where an optimizer step has several calls, or rows
        that are left out, give each call those of all rows. By default they are this batch's.
        """
        if self._has_gradient and not totals:
            raise UserError(
                f"The {self.name}'s forward_backward is called twice before optim_step, so each "
                "call needs the denominators of both. Pass Totals.of(first, second)."
            )
        self._has_gradient = True
        if not self.update:
            self.update = UpdateTally(self.name, self.info, self.peak_flops)
            self.updates += 1
        work = self.plan(batch, is_update=True)
        seed = request_seed(f"{self.role.seed}/{self.name}", int(batch.groups[:1].sum()))
        order = BackwardOrder(loss, totals or Totals.of(batch), columns, seed)
        # A micro-batch counts before its backward pass, so each rank has one unit more.
        with showing_progress(self._group, f"{self.name} update", sum(map(len, work)) + len(work)):
            results = self._group.forward_backward(work, *self.for_all_ranks(self.name, order))
        answers, packed_tokens = zip(*results, strict=True)
        if len(batch):
            self._trial_row = batch.only().take([int(batch.lengths.argmin())])
        rows = self.joined(batch, answers, columns)
        stride = self.info.sequence_ranks
        return self.update.add(rows, work[::stride], sum(packed_tokens[::stride]))

    def divided_groups(self, batch: Batch) -> Array:
        """Return for each row whether `forward_backward` would part it from others of its group."""
        work = self._planner.plan(self.name, batch, is_update=True)[:: self.info.sequence_ranks]
        places = Counter(group_id for own in work for rows in own for group_id in rows.prompts)
        return np.array([places[group_id] > 1 for group_id in batch.groups.tolist()])

    def optim_step(self, lr: float, ends_update: bool = True) -> Metrics:
        """Clip and apply the gradient, or skip it if it is not finite. Return the update's metrics.

        Say that it does not end the update if another step follows in this training step.
        """
        if not (self._has_gradient and (update := self.update)):
            raise UserError(f"The {self.name} has no gradient. Call forward_backward first.")
        self._has_gradient = False
        reports = self._group.optim_step(self.name, lr, ends_update)
        self.version = reports[0].version
        if ends_update:
            self.update = None
        if fault := reports[0].fault:
            raise diverged(f"The {self.name}'s {fault}")
        if weight := reports[0].non_finite_weight:
            raise diverged(f"After an update, the {self.name}'s {weight} is NaN, infinite or huge")
        return update.metrics(reports, lr)

    def export(self, target: Path) -> bool:
        """Write a Hugging Face folder. If that fails, show the cause and return False."""
        is_written = all(self._group.export(self.name, target.absolute()))
        worker_status(self._group)
        return is_written

    def require_sound(self) -> None:
        """Raise `DivergedError` unless the outputs are finite. Finite weights can overflow too."""
        if self._trial_row and self.role.kind == "policy":
            self.forward(self._trial_row, old_log_probs="log_probs")
        elif self._trial_row:
            self.forward(self._trial_row, values="values")
        self._trial_row = None

    def inputs(self, batch: Batch, columns: dict[str, str]) -> Batch:
        """Return the rows with only what a forward pass needs to give these columns."""
        replayed = ["routed_experts"] if self.role.router_replay == "R3" else []
        return batch.only(*replayed, *inputs_of(columns.values()))

    def plan(self, batch: Batch, is_update: bool) -> list[list[Batch]]:
        """Return each rank's micro-batches. Within an update, all have the update's limits."""
        if len(set(batch.ids.tolist())) < len(batch):  # Prompts and outputs are found by id.
            raise UserError(f"Rows for the {self.name} share an id. Give each group its own.")
        # The kept sets are the largest column, and only log-probs need them.
        rows = batch if self.role.kind == "policy" else batch.with_columns(kept_sets=None)
        return self._planner.plan(self.name, rows, is_update)

    def for_all_ranks(self, *arguments: Any) -> list[list[Any]]:
        return [[argument] * self._group.world_size for argument in arguments]

    def joined(self, batch: Batch, answers: Any, columns: dict[str, str]) -> Batch:
        """Add the columns of each rank's answer. The ranks of one sequence give the same one."""
        if not (columns and len(batch)):
            return batch
        distinct = answers[:: self.info.sequence_ranks]
        found = Batch.concat(rows for answer in distinct for rows in answer)
        batch = batch.join(found, *columns)
        # In RL, a reward that is not finite fails only its own episode, unless fp16 may be why.
        if self.role.kind != "reward" or self.role.training or self.info.is_fp16:
            require_finite(batch, next(iter(columns)), self.name)
        return batch
