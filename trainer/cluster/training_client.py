"""The driver's client of the training workers: batches go in, and new columns and metrics come
out."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from config.schema import UpdateConfig
from rollout.batch import Batch
from rollout.episodes import request_seed
from single_controller.base.group import WorkerGroup
from trainer.cluster.client import Client, diverged, require_finite
from trainer.cluster.dispatch import (
    Dispatcher,
    Update,
    micro_batches_of,
    planned_tokens,
    token_metrics,
)
from trainer.cluster.stop_signals import StopSignals
from trainer.memory.budgets import MicroBatchLimits
from trainer.monitoring.metrics import Metrics
from trainer.storage.checkpoint import Checkpoint
from workers.experts.routing import RoutingCounts
from workers.models.info import ModelInfo
from workers.optim.learner import POLICY_COLUMNS, MiniBatch, Schedule, UpdateReport
from workers.roles import Roles


class UpdateResult(NamedTuple):
    """An update's metrics, the micro-batches whose old log-probs it has found, and each rank's
    mini-batches."""

    metrics: Metrics
    measured: list[Batch]
    work: list[list[MiniBatch]]


class TrainingClient(Client):
    """A client that runs the models' forward passes and updates, and saves and loads them.

    It knows no loss.
    """

    def __init__(
        self,
        group: WorkerGroup,
        stop: StopSignals,
        roles: Roles,
        models: dict[str, ModelInfo],
        budgets: MicroBatchLimits,
    ) -> None:
        super().__init__(group, stop)
        self.roles = roles
        self.models = models
        self.dispatcher = Dispatcher(budgets, models, group.world_size)
        self.updates = 0
        """The number of updates that have begun, of any role."""
        self.weight_version = 0
        """The version of the actor's weights, which counts its optimizer steps."""
        self._trial_rows: dict[str, Batch] = {}
        """For each role that has changed since `require_sound`, a row that it has trained on."""

    def add_old_log_probs(self, batch: Batch) -> Batch:
        mode = self.roles["actor"].router_replay
        found = [*POLICY_COLUMNS, "routed_experts"] if mode == "R2" else POLICY_COLUMNS
        sent = ["routed_experts"] if mode == "R3" else []
        return self._forward("actor", "compute_log_probs", batch, *found, sent=sent)

    def add_ref_log_probs(self, batch: Batch) -> Batch:
        return self._forward("ref", "compute_ref_log_probs", batch, "ref_log_probs")

    def add_values(self, batch: Batch) -> Batch:
        return self._forward("critic", "compute_values", batch, "values")

    def add_rewards(self, batch: Batch) -> Batch:
        return self._forward("reward", "compute_rewards", batch, "rewards")

    def update(self, role: str, update: Update) -> UpdateResult:
        """Take the optimizer steps of one training step, with the objective that the role
        declares."""
        training, ranks = self.roles[role].training, self.group.world_size
        assert training, f"the {role} does not train"
        batch, work = update.batch, self.dispatcher.for_update(role, update)
        schedule = _schedule(
            update, len(work[0]), training.settings, f"{self.roles[role].seed}/{role}"
        )
        mini_batches = [*schedule.order, *schedule.measured[1:]]
        units = sum(
            len(rank_work[index].micro_batches) for rank_work in work for index in mini_batches
        )
        start = time.perf_counter()
        self.updates += 1
        # A micro-batch counts before its backward pass.
        with self._showing_progress(f"{role} update", units + ranks):
            reports = getattr(self.group, f"update_{role}")(work, [schedule] * ranks)
        seconds = time.perf_counter() - start
        if name := reports[0].non_finite_weight:
            raise diverged(f"After an update, the {role}'s {name} is NaN, infinite or huge")
        self._trial_rows[role] = batch.only().take(
            [int(np.where(update.counted, batch.lengths, np.inf).argmin())]
        )
        if role == "actor":
            self.weight_version = reports[0].version
        routing = _routing_metrics(sum((report.routing for report in reports), RoutingCounts()))
        stride = self.dispatcher.sequence_ranks(role)
        work, reports = work[::stride], reports[::stride]
        computed = rows_in(batch.only(), micro_batches_of(work))
        packed_tokens = sum(report.packed_tokens for report in reports)
        flops = training.settings.ppo_epochs * self.models[role].update_flops(computed)
        # Other prefixes may be shared too.
        flops *= min(1, packed_tokens / max(1, planned_tokens(computed)))
        metrics = {f"{role}/{name}": value for name, value in (_summed(reports) | routing).items()}
        metrics[f"{role}/lr"] = update.learning_rate
        metrics |= {
            f"perf/mfu/{role}": self.utilisation(role, flops, seconds),
            f"perf/tflop/{role}": flops / 1e12,
        }
        if role == "actor":
            metrics |= token_metrics(batch, work, packed_tokens)
        measured = [rows for report in reports for rows in report.measured]
        for rows in measured:
            require_finite(rows, "old_log_probs", role)
        return UpdateResult(metrics, measured, work)

    def require_sound(self) -> None:
        """Raise `DivergedError` unless the models compute finite outputs.

        Finite weights can still overflow.
        """
        for role, row in self._trial_rows.items():
            (self.add_values if role == "critic" else self.add_old_log_probs)(row)
        self._trial_rows = {}

    def utilisation(self, role: str, flops: float, seconds: float) -> float:
        """Return the model FLOPs utilisation, against the devices' measured speed."""
        return flops / seconds / (self.group.world_size * self.models[role].device_flops)

    def export_actor(self, target: Path) -> bool:
        """Write the actor as a Hugging Face folder.

        If that fails, show the cause and return False.
        """
        is_written = all(self.group.export_actor(target.absolute()))
        self.status()
        return is_written

    def finish_checkpoint(self) -> bool:
        """Wait for the checkpoint that is being written.

        If it has failed, show the cause and return False.
        """
        is_complete = self.group.finish_checkpoint()[0]
        self.status()
        return is_complete

    def load_checkpoint(self, checkpoint: Checkpoint, actor_weights_only: bool = False) -> None:
        """Load those of each role's stored contents that its `checkpoint.load_contents` asks
        for."""
        stored, contents = checkpoint.record.contents, {"actor": ["model"]}
        self.weight_version = checkpoint.record.progress.weight_version
        if not actor_weights_only:
            contents = {
                name: [
                    part
                    for part in stored[name]
                    if part in role.training.settings.checkpoint.load_contents
                ]
                for name, role in self.roles.items()
                if role.training
            }
        contents = {name: parts for name, parts in contents.items() if parts}
        self.group.load_checkpoint(checkpoint.folder, contents, self.weight_version)

    def _forward(
        self, role: str, method: str, batch: Batch, *columns: str, sent: Sequence[str] = ()
    ) -> Batch:
        inputs = batch.only(*sent)
        inputs = inputs if role in ("actor", "ref") else inputs.without_kept_sets()
        work = self.dispatcher.for_forward(role, inputs)
        with self._showing_progress(f"{role} forward", sum(map(len, work))):
            answers = getattr(self.group, method)(work)[:: self.dispatcher.sequence_ranks(role)]
        batch = batch.join(Batch.concat(rows for answer in answers for rows in answer), *columns)
        if role != "reward":  # A reward that is not finite fails only its own sample.
            require_finite(batch, columns[0], role)
        return batch


def rows_in(batch: Batch, parts: list[Batch]) -> Batch:
    """Return the rows of the batch that are in any of the parts."""
    return batch.where(
        np.isin(batch.ids, np.concatenate([batch.ids[:0], *(part.ids for part in parts)]))
    )


def _schedule(update: Update, mini_batches: int, settings: UpdateConfig, stream: str) -> Schedule:
    """Order the mini-batches of all epochs.

    The first needs no shuffling, since the prompts came in a random order.
    """
    seed = request_seed(stream, int(update.batch.groups[0]))
    random, first = np.random.default_rng(seed), np.arange(mini_batches)
    later = [
        random.permutation(first) if settings.shuffle else first
        for _ in range(settings.ppo_epochs - 1)
    ]
    measured = {"none": 0, "first mini-batch": 1, "all": mini_batches}[update.finds_old_log_probs]
    return Schedule(
        update.learning_rate, np.concatenate([first, *later]).tolist(), list(range(measured)), seed
    )


def _summed(reports: list[UpdateReport]) -> Metrics:
    norms = reports[0].grad_norms
    finite = [norm for norm in norms if math.isfinite(norm)]
    metrics = {
        "grad_norm": float(np.mean(finite or norms)),
        "skipped_updates": len(norms) - len(finite),
    }
    tokens = max(1, sum(report.tokens for report in reports))
    for report in reports:
        for terms, divisor in ((report.loss_terms, len(norms)), (report.token_sums, tokens)):
            for name, value in terms.items():
                metrics[name] = metrics.get(name, 0) + value / divisor
    return metrics


def _routing_metrics(counts: RoutingCounts) -> Metrics:
    """Describe the experts' load over all ranks, and what replay has changed.

    A dense model has no such metrics.
    """
    if not (choices := np.sum(counts.load)):
        return {}
    imbalance = counts.load.max(axis=1) / counts.load.mean(axis=1)
    metrics = {
        "experts/load_imbalance/mean": imbalance.mean(),
        "experts/load_imbalance/max": imbalance.max(),
        "experts/idle_ratio": (counts.load == 0).mean(),
    }
    if counts.replayed:
        metrics["router_replay/replayed_ratio"] = counts.replayed / choices
        metrics["router_replay/differing_ratio"] = counts.differing / counts.replayed
    return metrics
