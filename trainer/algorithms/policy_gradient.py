"""PPO, GRPO and their relatives, which differ in their advantage estimator and their policy loss.

A step computes only what its estimator and its loss read. Above all, the old log-probs get no pass
of their own unless they are read before the loss: the first mini-batch finds its own.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from config.schema import ACTOR_ROLE, Config, SamplingConfig
from rollout.batch import Array, Batch, Finish
from trainer.algorithms.advantages import ESTIMATORS, add_advantages
from trainer.algorithms.base import OnlineAlgorithm, Schedule, Setup
from trainer.algorithms.columns import needs_reference, with_data_columns, with_declared_columns
from trainer.algorithms.correction import apply_rollout_correction
from trainer.algorithms.kept_sets import kept_set_metrics
from trainer.algorithms.kl_penalty import TokenRewards
from trainer.algorithms.metrics import advantage_metrics, policy_metrics, policy_sample
from trainer.algorithms.mini_batches import MiniBatch, mini_batch_masks, optimizer_steps
from trainer.algorithms.registry import register_algorithm
from trainer.algorithms.roles import actor_role, critic_role, with_reference
from trainer.cluster.models import Models
from trainer.cluster.update_metrics import Pass, balance_metrics, token_metrics
from trainer.monitoring.meter import Meter
from workers.losses.covariance import Selector
from workers.losses.objectives import actor_loss, critic_loss
from workers.losses.policy import chosen_loss
from workers.roles import Roles

# These columns hold these outputs of the actor, as it was before the step's first optimizer step.
OLD_POLICY = {"old_log_probs": "log_probs", "entropy": "entropy"}
# A loss that has no such term, and an update that computed no row, report these as zero.
ZERO_UNLESS_REPORTED = ("pg_loss", "pg_clipfrac", "pg_clipfrac_lower", "ppo_kl")


@register_algorithm("policy_gradient")
class PolicyGradient(OnlineAlgorithm):
    """The policy-gradient step: model outputs, advantages, the critic's update, the actor's."""

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self.critic = models.get("critic")
        self._algorithm = config.algorithm
        self._settings = config.actor
        self._correction = config.correction
        self._group_size = config.widest.rollout.n
        self._critic_warmup = config.trainer.critic_warmup
        self._estimator = ESTIMATORS[config.algorithm.adv_estimator]
        self._policy_loss = chosen_loss(config.actor, config.correction)
        self._centers_scores = config.actor.policy_loss.centers_scores
        # R2 needs the old policy's pass for its choices of experts, whatever the loss reads.
        self._needs_old_policy = config.actor.router_replay.mode == "R2" or not (
            config.correction.bypass_mode or self._centers_scores
        )
        self._loss_reads_ref = config.actor.use_kl_loss or self._policy_loss.needs_ref_log_probs
        self._actor_loss = partial(actor_loss, config=config.actor, correction=config.correction)
        self._critic_loss = partial(critic_loss, config=config.critic)
        self._rewards = TokenRewards(config.algorithm)

    @classmethod
    def roles(cls, config: Config) -> Roles:
        actor = actor_role(config)
        roles = with_reference(config, actor) if needs_reference(config) else {ACTOR_ROLE: actor}
        if ESTIMATORS[config.algorithm.adv_estimator].needs_critic:
            roles["critic"] = critic_role(config)
        return roles

    @classmethod
    def missing_columns(cls, config: Config, saved: Batch) -> Iterator[str]:
        estimator = config.algorithm.adv_estimator
        if ESTIMATORS[estimator].needs_greedy_baseline and saved.baselines is None:
            yield f"no greedy baselines, which algorithm.adv_estimator={estimator} reads"
        if config.actor.policy_loss.centers_scores and saved.sampler_top_ids is None:
            yield "none of the engine's likeliest tokens, which loss_mode=score_centering reads"

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coefficient": float(self._rewards.kl_coefficient)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "kl_coefficient" in state and self._algorithm.kl_ctrl.type == "adaptive":
            self._rewards.kl_coefficient = state["kl_coefficient"]

    def prepare(self, episodes: Batch, setup: Setup, meter: Meter) -> Batch:
        declared = [*self._estimator.columns, *self._policy_loss.columns]
        rows = setup.training_rows
        episodes = with_data_columns(
            episodes, declared, lambda one: rows.of(one)[one.row].extra_info
        )
        if not self._estimator.needs_greedy_baseline:
            return episodes
        baselines = np.zeros(len(episodes))
        for environment in setup.environments.values():
            if len(own := environment.own_part(episodes)):
                groups = {group_id: prompt.row for group_id, prompt in own.prompts.items()}
                greedy = environment.for_evaluation(environment.rows, SamplingConfig(temperature=0))
                scored = greedy.sample(setup.generator, groups, meter, phase="gen_max")
                is_own = np.isin(episodes.groups, own.groups)
                baselines[is_own] = scored.scores[np.searchsorted(scored.groups, own.groups)]
        # Where the baseline's reward has failed, the response is its own, and teaches nothing.
        baselines = np.where(np.isnan(baselines), episodes.scores, baselines)
        return episodes.with_columns(baselines=baselines)

    def learn(self, batch: Batch, schedule: Schedule, meter: Meter) -> Batch | None:
        updates_actor = schedule.step >= self._critic_warmup
        if self._settings.router_replay.mode != "R3":  # Saved episodes may be of a run with it.
            batch = batch.with_columns(routed_experts=None)
        meter |= kept_set_metrics(batch)
        batch = self._with_model_outputs(batch, updates_actor, meter)
        self.models.stop.check()  # From here on the weights change, so the step must be finished.
        with meter.time("adv"):
            batch = self._with_advantages(batch, meter)
            weighted = apply_rollout_correction(batch, self._correction, meter)
        if self.critic:
            self.update_critic(weighted, schedule.learning_rate(self.critic), meter)
        if self._settings.mask_truncated_responses:
            weighted = _without_truncated(weighted)
        updates_actor = updates_actor and len(weighted) > 0
        # The metrics need old log-probs of some rows. If the update finds none, one group gets
        # them.
        measured = batch
        finds_some = updates_actor and self._update_finds_old_log_probs(weighted)
        if batch.old_log_probs is None and not finds_some:
            measured = self._with_old_policy(batch.take(batch.groups == batch.groups[0]), meter)
        if updates_actor:
            found = self.update_actor(weighted, schedule.learning_rate(self.actor), meter)
            measured = found or measured
        meter |= advantage_metrics(batch) | policy_metrics(measured, self._correction)
        return batch

    def _with_model_outputs(self, batch: Batch, updates_actor: bool, meter: Meter) -> Batch:
        """Run those forward passes whose outputs are read before the actor's update."""
        estimator, loss = self._estimator, self._policy_loss
        estimator_reads_actor = estimator.needs_entropy or estimator.needs_old_log_probs
        if self._algorithm.reads_old_log_probs or estimator_reads_actor or loss.select:
            batch = self._with_old_policy(batch, meter)
        is_in_advantages = self._algorithm.use_kl_in_reward or estimator.needs_ref_log_probs
        if is_in_advantages or (updates_actor and self._loss_reads_ref):
            with meter.time("ref"):
                batch = self.models["ref"].forward(batch, ref_log_probs="log_probs")
        if self.critic:
            with meter.time("values"):
                batch = self.critic.forward(batch, values="values")
        return batch

    def _with_old_policy(self, batch: Batch, meter: Meter) -> Batch:
        with meter.time("old_log_prob"):
            batch = self.actor.forward(batch, **self.old_policy_columns())
        flops = self.actor.info.forward_flops(batch)
        seconds = meter["timing_s/old_log_prob"]
        meter["perf/mfu/actor_infer"] = flops / seconds / self.actor.peak_flops
        return batch

    def _with_advantages(self, batch: Batch, meter: Meter) -> Batch:
        batch = self._rewards.add_to(batch, meter)
        batch = with_declared_columns(batch, self._estimator.columns)
        batch = add_advantages(batch, self._algorithm, self._group_size)
        # The loss's own columns come last, so that they can be computed from the advantages.
        later = [name for name in self._policy_loss.columns if name not in self._estimator.columns]
        return with_declared_columns(batch, later)

    def update_critic(self, batch: Batch, lr: float, meter: Meter) -> None:
        critic = self.models["critic"]
        with meter.time("update_critic"):
            sent = batch.only("values", "returns")
            steps = optimizer_steps(critic, sent, batch.trainable, batch.trainable)
            for number, mini_batch in enumerate(steps, 1):
                critic.forward_backward(mini_batch.rows, self._critic_loss, mini_batch.totals)
                meter |= critic.optim_step(lr, ends_update=number == len(steps))

    def update_actor(self, batch: Batch, lr: float, meter: Meter) -> Batch:
        """Update the actor. Return a sample of the rows whose old log-probs it has found."""
        meter |= {f"actor/{name}": 0.0 for name in ZERO_UNLESS_REPORTED}
        with meter.time("update_actor"):
            computed, counted = self.rows_of_update(batch)
            steps = optimizer_steps(self.actor, self.loss_inputs(batch), computed, counted)
            unmeasured = self._without_old_policy(steps)
            columns = self.old_policy_columns(is_replayed=len(steps) > 1)
            passes: dict[MiniBatch, Pass] = {}
            for number, mini_batch in enumerate(steps, 1):
                wanted = columns if number == 1 and unmeasured else {}
                done = self.actor.forward_backward(
                    mini_batch.rows, self._actor_loss, mini_batch.totals, **wanted
                )
                passes[mini_batch] = done
                if wanted:  # Until the first optimizer step, the actor is still the old policy.
                    mini_batch.rows = done.rows
                    for later in unmeasured[1:]:
                        later.rows = self.actor.forward(later.rows, **wanted)
                meter |= self.actor.optim_step(lr, ends_update=number == len(steps))
            meter |= balance_metrics(batch, passes.values()) | token_metrics(batch, passes.values())
            sample = policy_sample(batch, [mini_batch.rows for mini_batch in unmeasured])
        meter["actor/skipped_rows_ratio"] = 1 - computed.mean()
        if self._settings.use_kl_loss:
            meter["actor/kl_coef"] = self._settings.kl_loss_coef
        return sample

    def old_policy_columns(self, is_replayed: bool = True) -> dict[str, str]:
        """Return what a pass of the old policy finds. Under R2, later passes repeat its routing."""
        records_routing = is_replayed and self._settings.router_replay.mode == "R2"
        return OLD_POLICY | ({"routed_experts": "routed_experts"} if records_routing else {})

    def rows_of_update(self, batch: Batch) -> tuple[Array, Array]:
        """Return which rows have a gradient, and whose tokens count in the loss's denominators."""
        has_other_terms = self._settings.use_kl_loss or self._settings.entropy_coeff
        if self._policy_loss.zero_without_advantage and not has_other_terms:
            return batch.row_sums(batch.mask & (batch.advantages != 0)) > 0, batch.trainable
        return batch.trainable, batch.trainable

    def loss_inputs(self, batch: Batch) -> Batch:
        """Return the batch with only the columns that the actor's loss reads."""
        columns = ["advantages", "old_log_probs", "importance_weights", "routed_experts"]
        if self._loss_reads_ref:
            columns.append("ref_log_probs")
        if self._correction.uses_importance_weights or self._correction.bypass_mode:
            columns.append("sampler_log_probs")
        if self._centers_scores:
            columns += ["sampler_log_probs", "sampler_top_ids", "sampler_top_log_probs"]
        select = self._policy_loss.select
        return batch.only(*columns).with_columns(
            selected=self._selected_tokens(batch, select) if select else None,
            extras={name: batch.extras[name] for name in self._policy_loss.columns},
        )

    def _selected_tokens(self, batch: Batch, select: Selector) -> Array:
        """Let the loss choose its tokens from each mini-batch, by their old log-probs."""
        random = np.random.default_rng([self.actor.role.seed, batch.groups[0]])
        selected = np.zeros(len(batch.mask), dtype=bool)
        for members in mini_batch_masks(batch, self._settings):
            tokens = np.flatnonzero(batch.mask & batch.spread(members))
            if len(tokens):
                advantages = batch.advantages[tokens]
                chosen = select(advantages, batch.old_log_probs[tokens], self._settings, random)
                selected[tokens[chosen]] = True
        return selected

    def _without_old_policy(self, steps: list[MiniBatch]) -> list[MiniBatch]:
        """Return the mini-batches whose old log-probs the update must find."""
        if steps[0].rows.old_log_probs is not None:
            return []
        # Where only the metrics read them, the first mini-batch gives them for free.
        return list(dict.fromkeys(steps)) if self._needs_old_policy else steps[:1]

    def _update_finds_old_log_probs(self, batch: Batch) -> bool:
        has_gradient, _ = self.rows_of_update(batch)
        if not self._needs_old_policy:  # The first group is sure to be in the first mini-batch.
            has_gradient = has_gradient[batch.groups == batch.groups[0]]
        return bool(has_gradient.any())


def _without_truncated(batch: Batch) -> Batch:
    """Leave out the responses that were cut. Their scores have counted in the advantages."""
    is_whole = batch.spread(batch.finish != Finish.LENGTH)
    batch = batch.with_columns(mask=batch.mask & is_whole)
    return batch.where(batch.trainable)
