"""The workers as the loop sees them: batches in, batches and metrics out."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError
from config.schema import ROLLOUT, Config, LogProbPassConfig, UpdateConfig
from rollout.batch import Array, Batch
from rollout.engine import Sampling
from rollout.episodes import Episode
from rollout.vllm_arguments import vllm_environment
from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup, connect
from single_controller.ray.pool import gpus_per_node
from trainer.preflight import engine_name
from workers.colocated import ColocatedWorker, ModelFacts
from workers.planning import Budget, cut_mini_batches, plan_micro_batches
from workers.policy_losses import POLICY_LOSSES
from workers.reducer import Totals
from workers.update import POLICY_OUTPUTS, MiniBatch, UpdateReport

log = logging.getLogger("tandem")
TOKEN_BUDGET = {"cuda": 16384, "cpu": 1024}
MINI_BATCH_PROMPTS = 256
# Per token, a layer's matrices cost about 24 h^2 operations, and each attended key 4 h.
ATTENTION_SPAN_PER_HIDDEN = 6


@contextmanager
def start_workers(
    config: Config, with_critic: bool, log_dir: Path, worker_class: type[ColocatedWorker] = ColocatedWorker
) -> Iterator["Workers"]:
    trainer, engine = config.trainer, engine_name(config)
    on_gpu = trainer.device == "cuda"
    with connect():
        per_node = trainer.n_gpus_per_node or (on_gpu and gpus_per_node()) or 1
        pool = RayResourcePool([per_node] * trainer.nnodes, use_gpu=on_gpu)
        with RayWorkerGroup(
            pool,
            RayClassWithInitArgs(worker_class, config),
            ray_wait_register_center_timeout=trainer.ray_wait_register_center_timeout,
            worker_env=vllm_environment(trainer.device) if engine == "vllm" else {},
            log_dir=log_dir,
        ) as group:
            if pool.world_size % config.rollout.tensor_model_parallel_size:
                raise UserError(f"{ROLLOUT}.tensor_model_parallel_size must divide the {pool.world_size} devices.")
            precision = group.connect()[0]
            log.info(
                "%d worker(s) on %s, computing in %s. Starting %s; the workers' logs are in %s",
                *(
                    pool.world_size,
                    trainer.device,
                    precision,
                    "vLLM" if engine == "vllm" else "the built-in engine",
                    log_dir,
                ),
            )
            group.start_engine(engine)
            facts = group.load_models(with_critic)[0]
            for role, model in facts.items():
                if model.unpackable_because:
                    log.warning("The %s runs one row at a time, since %s.", role, model.unpackable_because)
                else:
                    log.info("The %s is packed, on the %s kernel.", role, model.kernel)
            yield Workers(config, group, facts)


class Workers:
    def __init__(self, config: Config, group: RayWorkerGroup, facts: dict[str, ModelFacts]) -> None:
        self.config = config
        self.group = group
        self.facts = facts
        self.count = group.world_size

    def check_alive(self) -> None:
        self.group.check_alive("reward")

    def sync_weights(self) -> None:
        self.group.sync_weights()

    def generate(self, episodes: list[Episode], sampling: Sampling, stream: str) -> Batch:
        """Each replica gets a run of neighbours, so that a group's prompt is cached in one place."""
        parallel = self.config.rollout.tensor_model_parallel_size
        bounds = np.linspace(0, len(episodes), self.count // parallel + 1).round().astype(int)
        shares = [episodes[bounds[rank // parallel] : bounds[rank // parallel + 1]] for rank in range(self.count)]
        answers = self.group.generate(shares, [sampling] * self.count, [stream] * self.count)
        return Batch.concat(answers[::parallel])

    def add_old_log_probs(self, batch: Batch) -> Batch:
        budget = self._pass_budget("actor", self.config.rollout)
        return self._add(batch, self.group.compute_log_probs, budget, *POLICY_OUTPUTS)

    def add_ref_log_probs(self, batch: Batch) -> Batch:
        return self._add(
            batch, self.group.compute_ref_log_probs, self._pass_budget("ref", self.config.ref), "ref_log_probs"
        )

    def add_values(self, batch: Batch) -> Batch:
        return self._add(batch, self.group.compute_values, self._update_budget("critic", self.config.critic), "values")

    def rows_with_gradient(self, batch: Batch) -> Array:
        """The others are left out of the actor's update."""
        actor = self.config.actor
        skips = POLICY_LOSSES[actor.policy_loss.loss_mode].zero_without_advantage
        if skips and not actor.use_kl_loss and not actor.entropy_coeff:
            return batch.row_sums(batch.mask & (batch.advantages != 0)) > 0
        return np.ones(len(batch), dtype=bool)

    def update_actor(self, batch: Batch, rate: float) -> tuple[dict[str, float], Batch]:
        """Returns metrics, and those rows whose old log-probs are now known."""
        actor, has_gradient = self.config.actor, self.rows_with_gradient(batch)
        needed = batch.only("advantages", "old_log_probs", *["ref_log_probs"] * actor.use_kl_loss)
        find_old = batch.old_log_probs is None
        work = self._mini_batches(needed, "actor", actor, has_gradient)
        reports = self.group.update_actor(work, [rate] * self.count, [find_old] * self.count)
        metrics = _update_metrics("actor", reports, rate) | {"actor/skipped_rows_ratio": 1 - has_gradient.mean()}
        if not has_gradient.any():
            metrics |= {f"actor/{name}": 0.0 for name in ("pg_loss", "pg_clipfrac", "pg_clipfrac_lower", "ppo_kl")}
        if actor.use_kl_loss:
            metrics["actor/kl_coef"] = actor.kl_loss_coef
        if not find_old:
            return metrics, batch
        computed = Batch.concat([batch.take([]), *(rows for report in reports for rows in report.computed)])
        return metrics, batch.with_ids(computed.ids).join(computed, *POLICY_OUTPUTS)

    def update_critic(self, batch: Batch, rate: float) -> dict[str, float]:
        work = self._mini_batches(
            batch.only("values", "returns"), "critic", self.config.critic, np.ones(len(batch), bool)
        )
        return _update_metrics("critic", self.group.update_critic(work, [rate] * self.count), rate)

    def export_actor(self, target: Path) -> None:
        self.group.export_actor(target.absolute())

    def status(self) -> dict[str, float]:
        """Shows the workers' new warnings, and returns the memory metrics of the fullest."""
        answers = self.group.status()
        for line in dict.fromkeys(line for _, lines in answers for line in lines):
            log.warning("%s", line)
        return {name: max(metrics[name] for metrics, _ in answers) for name in answers[0][0]}

    def _add(self, batch: Batch, method: Callable[..., list[list[Batch]]], budget: Budget, *names: str) -> Batch:
        answers = method(self._micro_batches(batch.only(), budget))
        return batch.join(Batch.concat(rows for answer in answers for rows in answer), *names)

    def _mini_batches(self, batch: Batch, role: str, config: UpdateConfig, computed: Array) -> list[list[MiniBatch]]:
        work: list[list[MiniBatch]] = [[] for _ in range(self.count)]
        for rows in cut_mini_batches(batch, config.ppo_mini_batch_size or MINI_BATCH_PROMPTS):
            totals = Totals.of(batch.only().take(rows))
            parts = self._micro_batches(batch.take(rows[computed[rows]]), self._update_budget(role, config))
            for own, micro_batches in zip(work, parts, strict=True):
                own.append(MiniBatch(micro_batches, totals))
        return work

    def _micro_batches(self, batch: Batch, budget: Budget) -> list[list[Batch]]:
        return [[batch.take(rows) for rows in own] for own in plan_micro_batches(batch, self.count, budget)]

    def _pass_budget(self, role: str, config: LogProbPassConfig) -> Budget:
        return self._budget(role, config.log_prob_max_token_len_per_gpu, config.log_prob_micro_batch_size_per_gpu)

    def _update_budget(self, role: str, config: UpdateConfig) -> Budget:
        return self._budget(role, config.ppo_max_token_len_per_gpu, config.ppo_micro_batch_size_per_gpu)

    def _budget(self, role: str, tokens: int | None, rows: int | None) -> Budget:
        facts = self.facts[role]
        return Budget(
            tokens or TOKEN_BUDGET[self.config.trainer.device],
            1 if facts.unpackable_because else rows,
            ATTENTION_SPAN_PER_HIDDEN * facts.hidden_size,
        )


def _update_metrics(role: str, reports: list[UpdateReport], rate: float) -> dict[str, Any]:
    norms = reports[0].grad_norms
    finite = [norm for norm in norms if math.isfinite(norm)]
    if skipped := len(norms) - len(finite):
        log.warning("The %s skipped %d of %d updates, since their gradient was not finite.", role, skipped, len(norms))
    metrics = {"lr": rate, "grad_norm": float(np.mean(finite or norms)), "skipped_updates": skipped}
    tokens = max(1, sum(report.tokens for report in reports))
    for report in reports:
        for terms, divisor in ((report.shares, len(norms)), (report.sums, tokens)):
            for name, value in terms.items():
                metrics[name] = metrics.get(name, 0) + value / divisor
    return {f"{role}/{name}": value for name, value in metrics.items()}
