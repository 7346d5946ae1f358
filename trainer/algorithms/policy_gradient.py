"""PPO, GRPO and their relatives, which differ in their advantage estimator and their policy
loss."""

import functools
from dataclasses import replace

import numpy as np

from config.schema import Config, SamplingConfig
from config.schema.training import DEFAULT_MINI_BATCH_PROMPTS
from rollout.batch import Array, Batch, Finish
from trainer.algorithms.advantages import ESTIMATORS, add_advantages
from trainer.algorithms.base import Algorithm
from trainer.algorithms.columns import needs_reference, with_data_columns, with_declared_columns
from trainer.algorithms.correction import apply_rollout_correction
from trainer.algorithms.kept_sets import KeptSetMonitor
from trainer.algorithms.kl_penalty import TokenRewards
from trainer.algorithms.metrics import batch_metrics, policy_metrics, subsample_rows
from trainer.algorithms.roles import actor_role, critic_role, reward_model_role, with_reference
from trainer.cluster.dispatch import Update, balance_metrics
from trainer.cluster.generator import Generator
from trainer.cluster.training_client import TrainingClient, rows_in
from trainer.episodes.environment import Environment
from trainer.monitoring.meter import Meter
from workers.batching.planning import cut_mini_batches
from workers.losses.covariance import Selector
from workers.losses.objectives import actor_objective, critic_objective
from workers.losses.policy import chosen_loss
from workers.optim.learner import POLICY_COLUMNS
from workers.optim.optimizer import learning_rate
from workers.roles import Roles

# A loss that has no such term, and an update that computed no row, report these as zero.
ACTOR_METRICS = dict.fromkeys(
    ("actor/pg_loss", "actor/pg_clipfrac", "actor/pg_clipfrac_lower", "actor/ppo_kl"), 0.0
)


class PolicyGradient(Algorithm):
    """The policy-gradient step.

    It computes only the log-probs and values that its estimator and its loss read.
    """

    def __init__(
        self, config: Config, client: TrainingClient, total_steps: int, kl_coefficient: float | None
    ) -> None:
        super().__init__(config, client, total_steps, kl_coefficient)
        self._rewards = TokenRewards(config.algorithm)
        self._kept_sets = KeptSetMonitor()
        self._estimator = ESTIMATORS[config.algorithm.adv_estimator]
        self._loss = chosen_loss(config.actor, config.correction)
        if kl_coefficient is not None and config.algorithm.kl_ctrl.type == "adaptive":
            self._rewards.controller.coefficient = kl_coefficient

    @classmethod
    def roles(cls, config: Config) -> Roles:
        objective = functools.partial(
            actor_objective, config=config.actor, correction=config.correction
        )
        roles = {"actor": actor_role(config, objective)}
        if not config.trainer.val_only:
            if needs_reference(config):
                roles = with_reference(config, roles["actor"])
            if ESTIMATORS[config.algorithm.adv_estimator].needs_critic:
                objective = functools.partial(critic_objective, config=config.critic)
                roles["critic"] = critic_role(config, objective)
        # Saved episodes have their scores already.
        if config.reward.reward_model.enable and config.needs_engine:
            roles["reward"] = reward_model_role(config)
        return roles

    @property
    def kl_coefficient(self) -> float:
        return self._rewards.controller.coefficient

    def prepare(
        self, episodes: Batch, environment: Environment, generator: Generator, meter: Meter
    ) -> Batch:
        """Add the columns that need the prompts or the engine.

        They are saved with the episodes, for a replay.
        """
        declared = [*self._estimator.columns, *self._loss.columns]
        episodes = with_data_columns(
            episodes, declared, lambda row: environment.rows[row].extra_info
        )
        if not self._estimator.needs_greedy_baseline:
            return episodes
        rows = {group_id: prompt.row for group_id, prompt in episodes.prompts.items()}
        baseline = environment.for_evaluation(environment.rows, SamplingConfig(temperature=0))
        greedy = baseline.sample(generator, rows, meter, phase="gen_max")
        baselines = greedy.scores[np.searchsorted(greedy.groups, episodes.groups)]
        # Where the baseline's reward call failed, the response is its own baseline, and teaches
        # nothing.
        return episodes.with_columns(
            baselines=np.where(np.isnan(baselines), episodes.scores, baselines)
        )

    def learn(self, batch: Batch, step: int, meter: Meter) -> Batch | None:
        config, client = self.config, self.client
        has_critic, updates_actor = "critic" in client.roles, step >= config.trainer.critic_warmup
        # Stored episodes may come from a run that had it.
        if config.actor.router_replay.mode != "R3":
            batch = batch.with_columns(routed_experts=None)
        meter |= self._kept_sets.observe(batch)
        batch = self._with_model_outputs(batch, updates_actor, meter)
        client.stop.check()  # From here on the weights change, so the step must be finished.
        with meter.time("adv"):
            batch = with_declared_columns(
                self._rewards.add_to(batch, meter), self._estimator.columns
            )
            batch = add_advantages(batch, config.algorithm, config.rollout.n)
            batch = with_declared_columns(
                batch, [name for name in self._loss.columns if name not in self._estimator.columns]
            )
            weighted = apply_rollout_correction(batch, config.correction, meter)
        if has_critic:
            self.update_critic(
                weighted, learning_rate(config.critic.optim, step, self.total_steps), meter
            )
        # Their scores have still counted in their groups' advantages.
        if config.actor.mask_truncated_responses:
            weighted = weighted.with_columns(
                mask=weighted.mask & weighted.spread(weighted.finish != Finish.LENGTH)
            )
            weighted = weighted.where(weighted.trainable)
        updates_actor = updates_actor and len(weighted) > 0
        # The metrics need old log-probs for some rows. If the update will find none, one group gets
        # a forward pass.
        measured = batch
        if batch.old_log_probs is None and not (
            updates_actor and self._update_finds_old_log_probs(weighted)
        ):
            measured = self._add_old_log_probs(batch.take(batch.groups == batch.groups[0]), meter)
        if updates_actor:
            actor_lr = learning_rate(config.actor.optim, step, self.total_steps)
            measured = self.update_actor(weighted, actor_lr, meter) or measured
        meter |= batch_metrics(batch) | policy_metrics(measured, config.correction)
        return batch

    def _with_model_outputs(self, batch: Batch, updates_actor: bool, meter: Meter) -> Batch:
        """Run those forward passes whose outputs are read before the actor's update."""
        config, estimator = self.config, self._estimator
        if (
            config.needs_old_log_prob_pass
            or self._loss.select
            or estimator.needs_entropy
            or estimator.needs_old_log_probs
        ):
            batch = self._add_old_log_probs(batch, meter)
        is_in_loss = updates_actor and (config.actor.use_kl_loss or self._loss.needs_ref_log_probs)
        if config.algorithm.use_kl_in_reward or estimator.needs_ref_log_probs or is_in_loss:
            with meter.time("ref"):
                batch = self.client.add_ref_log_probs(batch)
        if "critic" in self.client.roles:
            with meter.time("values"):
                batch = self.client.add_values(batch)
        return batch

    def update_critic(self, batch: Batch, lr: float, meter: Meter) -> None:
        prompts = self.config.critic.ppo_mini_batch_size or DEFAULT_MINI_BATCH_PROMPTS
        sent = batch.only("values", "returns").without_kept_sets()
        update = Update(sent, lr, prompts, computed=batch.trainable, counted=batch.trainable)
        with meter.time("update_critic"):
            meter |= self.client.update("critic", update).metrics

    def update_actor(self, batch: Batch, lr: float, meter: Meter) -> Batch:
        """Update the actor, and return a sample of the rows whose old log-probs the update has
        found."""
        with meter.time("update_actor"):
            update = self._actor_update(batch, lr)
            metrics, micro_batches, work = self.client.update("actor", update)
            sample = subsample_rows(rows_in(batch.only("sampler_log_probs"), micro_batches))
            if len(sample):
                sample = sample.join(
                    Batch.concat(rows_in(rows, [sample]) for rows in micro_batches), *POLICY_COLUMNS
                )
            meter |= ACTOR_METRICS | metrics | balance_metrics(batch, work)
        meter["actor/skipped_rows_ratio"] = 1 - update.computed.mean()
        if self.config.actor.use_kl_loss:
            meter["actor/kl_coef"] = self.config.actor.kl_loss_coef
        return sample

    def rows_with_gradient(self, batch: Batch) -> Array:
        """Return which rows the actor's update must compute."""
        actor = self.config.actor
        has_other_terms = actor.use_kl_loss or actor.entropy_coeff
        if self._loss.zero_without_advantage and not has_other_terms:
            return batch.row_sums(batch.mask & (batch.advantages != 0)) > 0
        return batch.trainable

    def _actor_update(self, batch: Batch, lr: float, *more_columns: str) -> Update:
        actor, correction = self.config.actor, self.config.correction
        columns = [
            "advantages",
            "old_log_probs",
            "importance_weights",
            "routed_experts",
            *more_columns,
        ]
        if actor.use_kl_loss or self._loss.needs_ref_log_probs:
            columns.append("ref_log_probs")
        if correction.uses_importance_weights or correction.bypass_mode:
            columns.append("sampler_log_probs")
        prompts = actor.ppo_mini_batch_size or DEFAULT_MINI_BATCH_PROMPTS
        if select := self._loss.select:
            batch = batch.with_columns(selected=self._selected_tokens(batch, select, prompts))
            columns.append("selected")
        sent = batch.only(*columns).with_columns(
            extras={name: batch.extras[name] for name in self._loss.columns}
        )
        update = Update(sent, lr, prompts, self.rows_with_gradient(batch), counted=batch.trainable)
        if batch.old_log_probs is not None:
            return update
        # In bypass mode only the metrics read them, and the first mini-batch gives them for free.
        return replace(
            update, finds_old_log_probs="first mini-batch" if correction.bypass_mode else "all"
        )

    def _selected_tokens(
        self, batch: Batch, select: Selector, prompts_per_mini_batch: int
    ) -> Array:
        """Let the loss choose its tokens from each mini-batch, by their old log-probs."""
        random = np.random.default_rng([self.config.trainer.seed, batch.groups[0]])
        selected = np.zeros(len(batch.mask), dtype=bool)
        for rows in cut_mini_batches(batch, prompts_per_mini_batch):
            tokens = np.flatnonzero(batch.mask & batch.spread(np.isin(np.arange(len(batch)), rows)))
            if len(tokens):
                chosen = select(
                    batch.advantages[tokens], batch.old_log_probs[tokens], self.config.actor, random
                )
                selected[tokens[chosen]] = True
        return selected

    def _update_finds_old_log_probs(self, batch: Batch) -> bool:
        has_gradient = self.rows_with_gradient(batch)
        # The first group is sure to be in the first mini-batch.
        if self.config.correction.bypass_mode:
            has_gradient = has_gradient[batch.groups == batch.groups[0]]
        return bool(has_gradient.any())

    def _add_old_log_probs(self, batch: Batch, meter: Meter) -> Batch:
        with meter.time("old_log_prob"):
            batch = self.client.add_old_log_probs(batch)
        flops = self.client.models["actor"].forward_flops(batch)
        meter["perf/mfu/actor_infer"] = self.client.utilisation(
            "actor", flops, meter["timing_s/old_log_prob"]
        )
        return batch
