"""What is learnt from one step's episodes."""

from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.advantages import add_advantages
from trainer.algorithms.correction import corrected
from trainer.algorithms.kl_penalty import TokenRewards
from trainer.cluster.workers import Workers
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import batch_metrics, policy_metrics
from workers.optim.optimizer import learning_rate


class Algorithm:
    def __init__(self, config: Config, workers: Workers, total_steps: int, kl_coefficient: float | None = None) -> None:
        self.config = config
        self.workers = workers
        self.total_steps = total_steps
        self.rewards = TokenRewards(config.algorithm)
        if kl_coefficient is not None and config.algorithm.kl_ctrl.type == "adaptive":
            self.rewards.controller.coefficient = kl_coefficient

    @property
    def kl_coefficient(self) -> float:
        return self.rewards.controller.coefficient

    def learn(self, batch: Batch, step: int, meter: Meter) -> Batch:
        """Every row of `batch` has a token to train. Returns it with its advantages."""
        config, workers = self.config, self.workers
        has_critic, updates_actor = "critic" in workers.facts, step >= config.trainer.critic_warmup
        if config.needs_old_log_prob_pass:
            batch = self._add_old_log_probs(batch, meter)
        if config.algorithm.use_kl_in_reward or (config.actor.use_kl_loss and updates_actor):
            with meter.time("ref"):
                batch = workers.add_ref_log_probs(batch)
        if has_critic:
            with meter.time("values"):
                batch = workers.add_values(batch)
        workers.stop.check()  # From here on the weights change, so the step must be finished.
        with meter.time("adv"):
            batch = add_advantages(self.rewards.add_to(batch, meter), config.algorithm, config.rollout.n)
            trained = corrected(batch, config.correction, meter)
        if has_critic:
            with meter.time("update_critic"):
                meter |= workers.update_critic(trained, learning_rate(config.critic.optim, step, self.total_steps))
        seen = batch
        if batch.old_log_probs is None and not (updates_actor and workers.update_measures_rows(batch)):
            seen = self._add_old_log_probs(batch.take(batch.groups == batch.groups[0]), meter)  # For the metrics.
        if updates_actor:
            with meter.time("update_actor"):
                metrics, measured = workers.update_actor(
                    trained, learning_rate(config.actor.optim, step, self.total_steps)
                )
            meter |= metrics
            seen = measured or seen
        meter |= batch_metrics(batch) | policy_metrics(seen, config)
        return batch

    def _add_old_log_probs(self, batch: Batch, meter: Meter) -> Batch:
        with meter.time("old_log_prob"):
            batch = self.workers.add_old_log_probs(batch)
        flops = self.workers.facts["actor"].forward_flops(batch)
        meter["perf/mfu/actor_infer"] = self.workers.utilisation("actor", flops, meter["timing_s/old_log_prob"])
        return batch
