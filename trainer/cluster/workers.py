"""The workers as the loop sees them: batches in, batches and metrics out."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from config.schema import Config, UpdateConfig
from rollout.batch import Array, Batch
from rollout.engines.base import Sampling
from rollout.episodes import Episode, request_seed
from rollout.scheduler import StopPolicy
from single_controller.base.group import WorkerGroup
from trainer.cluster.dispatch import (
    TOKEN_BUDGET,
    UPDATE_KEYS,
    Dispatcher,
    MicroBatchSizes,
    balance_metrics,
    epoch_order,
    token_metrics,
)
from trainer.cluster.stop_signals import StopSignals
from trainer.console.bars import bar, is_terminal
from trainer.monitoring.metrics import representatives
from trainer.storage.checkpoint import Checkpoint
from workers.checkpoint.shards import Commit
from workers.losses.policy import chosen_loss
from workers.models.info import ModelInfo
from workers.optim.learner import POLICY_OUTPUTS, MiniBatch, Schedule, UpdateReport

log = logging.getLogger("tandem")
# A loss that has no such term, and an update that computed no row, report them as zero.
ACTOR_METRICS = dict.fromkeys(("actor/pg_loss", "actor/pg_clipfrac", "actor/pg_clipfrac_lower", "actor/ppo_kl"), 0.0)


class Workers:
    def __init__(
        self,
        config: Config,
        group: WorkerGroup,
        facts: dict[str, ModelInfo],
        largest_cpu_budget: int = TOKEN_BUDGET["cpu"],
    ) -> None:
        self.config = config
        self.group = group
        self.facts = facts
        self.count = group.world_size
        self.stop = StopSignals()
        self._dispatcher = Dispatcher(config, facts, self.count, largest_cpu_budget)

    @property
    def last_sizes(self) -> MicroBatchSizes | None:
        return self._dispatcher.last_sizes

    def obey(self, stop: StopSignals) -> None:
        """From now on, a signal breaks generation and scoring off."""
        self.stop, self.group.should_interrupt = stop, stop.were_received

    def check_alive(self) -> None:
        self.stop.check()
        self.group.check_alive("reward")

    def sync_weights(self) -> None:
        self.group.sync_weights()

    def generate(
        self,
        episodes: list[Episode],
        sampling: Sampling,
        stream: str,
        terms: StopPolicy | None = None,
        name: str = "generation",
    ) -> Batch:
        """In the order of ids. A fixed share is a run of neighbours, so that a prompt is cached in one place."""
        rollout, terms = self.config.rollout, terms or StopPolicy()
        parallel = rollout.tensor_model_parallel_size
        replicas = self.count // parallel
        shares: list[list[Episode]] = [[] for _ in range(self.count)]
        if rollout.dynamic_dispatch:
            # Half of the work is held back, or there would be none left to hand to a replica that is early.
            terms = replace(
                terms, room=min(rollout.max_num_seqs, math.ceil(len(episodes) / replicas / min(replicas, 2)))
            )
            shares[::parallel] = [episodes] * replicas
        elif terms.enough:  # Groups must stay whole, and the oldest are spread over all replicas.
            turn = {
                group_id: number
                for number, group_id in enumerate(dict.fromkeys(one.prompt.group_id for one in episodes))
            }
            shares[::parallel] = [
                [one for one in episodes if turn[one.prompt.group_id] % replicas == n] for n in range(replicas)
            ]
        else:
            bounds = np.linspace(0, len(episodes), replicas + 1).round().astype(int)
            shares[::parallel] = [episodes[start:end] for start, end in itertools.pairwise(bounds)]
        with self._showing(name, len(episodes)):
            answers = self.group.generate(shares, *([same] * self.count for same in (sampling, stream, terms)))
        self.stop.check()
        batch = Batch.concat(answers[::parallel])
        batch = batch if (np.diff(batch.ids) > 0).all() else batch.take(np.argsort(batch.ids))
        return batch.with_columns(
            prompts={one.prompt.group_id: one.prompt for one in episodes if one.prompt.group_id in batch.prompts}
        )

    def add_old_log_probs(self, batch: Batch) -> Batch:
        return self._add("actor", batch, self.group.compute_log_probs, *POLICY_OUTPUTS)

    def add_ref_log_probs(self, batch: Batch) -> Batch:
        return self._add("ref", batch, self.group.compute_ref_log_probs, "ref_log_probs")

    def add_values(self, batch: Batch) -> Batch:
        return self._add("critic", batch, self.group.compute_values, "values")

    def add_rewards(self, batch: Batch) -> Batch:
        return self._add("reward", batch, self.group.compute_rewards, "rewards")

    def rows_with_gradient(self, batch: Batch) -> Array:
        """The others are left out of the actor's update."""
        actor = self.config.actor
        if batch.teacher_prompts is not None:
            return batch.trainable & np.array([len(prompt) > 0 for prompt in batch.teacher_prompts])
        if chosen_loss(actor, self.config.correction).zero_without_advantage and not (
            actor.use_kl_loss or actor.entropy_coeff
        ):
            return batch.row_sums(batch.mask & (batch.advantages != 0)) > 0
        return batch.trainable

    def update_measures_rows(self, batch: Batch) -> bool:
        """Whether the actor's update is sure to find the old log-probs of some row."""
        has_gradient = self.rows_with_gradient(batch)
        # In bypass mode it finds only those of the first mini-batch.
        return bool(
            has_gradient[batch.groups == batch.groups[0]].any()
            if self.config.correction.bypass_mode
            else has_gradient.any()
        )

    def update_actor(self, batch: Batch, rate: float) -> tuple[dict[str, float], Batch]:
        """Returns metrics, and representatives of the rows whose old log-probs it had to find."""
        actor, correction, has_gradient = self.config.actor, self.config.correction, self.rows_with_gradient(batch)
        columns = ["advantages", "old_log_probs", "importance_weights", "teacher_prompts"]
        columns += ["ref_log_probs"] * actor.use_kl_loss
        columns += ["sampler_log_probs"] * (correction.weighs or correction.bypass_mode)
        work = self._dispatcher.for_update("actor", actor, batch.only(*columns), has_gradient)
        # In bypass mode only the metrics read them, and the first mini-batch gives them for free.
        measured = 0 if batch.old_log_probs is not None else 1 if correction.bypass_mode else len(work[0])
        metrics, computed = self._update("actor", actor, batch, work, rate, measured)
        metrics = ACTOR_METRICS | metrics | balance_metrics(batch, work[:: self._dispatcher.sequence_ranks("actor")])
        metrics["actor/skipped_rows_ratio"] = 1 - has_gradient.mean()
        if actor.use_kl_loss:
            metrics["actor/kl_coef"] = actor.kl_loss_coef
        return metrics, _with_policy_outputs(batch, computed)

    def imitate(self, batch: Batch, rate: float) -> dict[str, float]:
        work = self._dispatcher.for_update("actor", self.config.actor, batch.only(), batch.trainable)
        return self._update("actor", self.config.actor, batch, work, rate, measured=0)[0]

    def update_critic(self, batch: Batch, rate: float) -> dict[str, float]:
        work = self._dispatcher.for_update(
            "critic", self.config.critic, batch.only("values", "returns"), batch.trainable
        )
        return self._update("critic", self.config.critic, batch, work, rate, measured=0)[0]

    def utilisation(self, role: str, flops: float, seconds: float) -> float:
        return flops / seconds / (self.count * self.facts[role].device_flops)

    def export_actor(self, target: Path) -> bool:
        """If it cannot be written, the workers' warning says why."""
        is_written = all(self.group.export_actor(target.absolute()))
        self.status()
        return is_written

    def start_checkpoint(self, folder: Path, parts: dict[str, list[str]], commit: Commit) -> None:
        self.group.start_checkpoint(folder, parts, commit)

    def finish_checkpoint(self) -> bool:
        """Whether it is whole. If not, the workers' warning says why."""
        is_whole = self.group.finish_checkpoint()[0]
        self.status()
        return is_whole

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        wanted = {
            role: self.config.update_of(role).checkpoint.load_contents for role in self.facts if role in UPDATE_KEYS
        }
        parts = {
            role: [part for part in checkpoint.record.contents[role] if part in own] for role, own in wanted.items()
        }
        if self.config.trainer.val_only:
            parts = {"actor": ["model"]}
        self.group.load_checkpoint(checkpoint.folder, {role: own for role, own in parts.items() if own})

    @contextmanager
    def tracing(self, step: int, default_folder: Path) -> Iterator[None]:
        """Does nothing unless the step is one of those to profile."""
        profiler = self.config.global_profiler
        if step in profiler.steps:
            self.group.start_trace()
        yield
        if step in profiler.steps:
            folder = Path(profiler.save_path or default_folder).expanduser().absolute()
            self.group.save_trace(folder, step)
            log.info("The traces of step %d are in %s", step, folder)

    def status(self) -> dict[str, float]:
        """Shows the workers' new warnings, and returns the memory metrics of the fullest."""
        answers = self.group.status()
        for line in dict.fromkeys(line for _, lines in answers for line in lines):
            log.warning("%s", line)
        return {name: max(metrics[name] for metrics, _ in answers) for name in answers[0][0]}

    @contextmanager
    def _showing(self, name: str, units: int) -> Iterator[None]:
        with bar(name, recurs=True) as show:
            self.group.on_progress = (lambda done: show(done / max(units, 1))) if is_terminal() else None
            yield
            self.group.on_progress = None

    def _add(self, role: str, batch: Batch, method: Callable[..., list[list[Batch]]], *names: str) -> Batch:
        work = self._dispatcher.for_pass(role, batch.only())
        with self._showing(f"{role} pass", sum(map(len, work))):
            answers = method(work)[:: self._dispatcher.sequence_ranks(role)]
        return batch.join(Batch.concat(rows for answer in answers for rows in answer), *names)

    def _update(
        self, role: str, config: UpdateConfig, batch: Batch, work: list[list[MiniBatch]], rate: float, measured: int
    ) -> tuple[dict[str, float], list[Batch]]:
        seed = request_seed(f"{self.config.trainer.seed}/{role}", int(batch.groups[0]))
        order = epoch_order(len(work[0]), config, seed)
        start = time.perf_counter()
        passes = sum(len(own[index].micro_batches) for own in work for index in (*order, *range(1, measured)))
        with self._showing(f"{role} update", passes + self.count):  # A pass counts before it has gone backward.
            reports = getattr(self.group, f"update_{role}")(
                work, [Schedule(rate, order, list(range(measured)), seed)] * self.count
            )
        seconds, reports = time.perf_counter() - start, reports[:: self._dispatcher.sequence_ranks(role)]
        computed = _among(batch.only(), [rows for own in work for part in own for rows in part.micro_batches])
        flops = config.ppo_epochs * self.facts[role].update_flops(computed)
        speed = {f"perf/mfu/{role}": self.utilisation(role, flops, seconds), f"perf/tflop/{role}": flops / 1e12}
        if role == "actor":
            speed |= token_metrics(batch, work[:: self._dispatcher.sequence_ranks(role)])
        return _update_metrics(role, reports, rate) | speed, [rows for report in reports for rows in report.computed]


def _among(batch: Batch, parts: list[Batch]) -> Batch:
    return batch.where(np.isin(batch.ids, np.concatenate([batch.ids[:0], *(part.ids for part in parts)])))


def _with_policy_outputs(batch: Batch, computed: list[Batch]) -> Batch:
    chosen = representatives(_among(batch.only("sampler_log_probs"), computed))
    if not len(chosen):
        return chosen
    return chosen.join(Batch.concat(_among(part, [chosen]) for part in computed), *POLICY_OUTPUTS)


def _update_metrics(role: str, reports: list[UpdateReport], rate: float) -> dict[str, Any]:
    norms = reports[0].grad_norms
    finite = [norm for norm in norms if math.isfinite(norm)]
    metrics = {"lr": rate, "grad_norm": float(np.mean(finite or norms)), "skipped_updates": len(norms) - len(finite)}
    tokens = max(1, sum(report.tokens for report in reports))
    for report in reports:
        for terms, divisor in ((report.shares, len(norms)), (report.sums, tokens)):
            for name, value in terms.items():
                metrics[name] = metrics.get(name, 0) + value / divisor
    return {f"{role}/{name}": value for name, value in metrics.items()}
