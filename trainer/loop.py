"""The training loop."""

import logging

from config.schema import Config
from rollout.batch import Batch
from trainer.advantages import add_advantages
from trainer.kl_penalty import TokenRewards
from trainer.loggers import Loggers
from trainer.meter import Meter
from trainer.metrics import batch_metrics, episode_metrics, policy_metrics, speed_metrics
from trainer.run_folder import RunFolder
from trainer.source import PlainSource
from trainer.validation import Validator
from trainer.worker_group import Workers
from workers.optimizer import learning_rate

log = logging.getLogger("tandem")


class Trainer:
    def __init__(
        self,
        config: Config,
        workers: Workers,
        source: PlainSource,
        validator: Validator,
        loggers: Loggers,
        run_folder: RunFolder,
    ) -> None:
        self.config = config
        self.workers = workers
        self.source = source
        self.validator = validator
        self.loggers = loggers
        self.run_folder = run_folder
        self.rewards = TokenRewards(config.algorithm)
        self.total_steps = source.order.total_steps

    def fit(self) -> None:
        trainer = self.config.trainer
        if trainer.val_before_train and (metrics := self.validator.run()):
            self.loggers.log(0, metrics)
        for step in range(1, self.total_steps + 1):
            meter, last = Meter(), step == self.total_steps
            with meter.time("step"):
                episodes = self.source.next(meter)
                self.learn(episodes.take(episodes.row_sums(episodes.mask) > 0), step, meter)
            if last:
                with meter.time("save_checkpoint"):
                    self.workers.export_actor(self.run_folder.model_at(step))
            if trainer.test_freq > 0 and (last or step % trainer.test_freq == 0):
                with meter.time("testing"):
                    meter |= self.validator.run()
            meter |= episode_metrics(episodes, self.config) | self.workers.status()
            meter |= speed_metrics(episodes, meter, self.workers.count)
            self.loggers.log(step, {"training/global_step": step, **meter})
        log.info("The trained model is in %s", self.run_folder.model_at(self.total_steps))

    def learn(self, batch: Batch, step: int, meter: Meter) -> None:
        config, workers = self.config, self.workers
        updates_actor = step >= config.trainer.critic_warmup
        if config.algorithm.use_kl_in_reward:  # Otherwise the actor's update finds the old log-probs as it goes.
            with meter.time("old_log_prob"):
                batch = workers.add_old_log_probs(batch)
        if config.algorithm.use_kl_in_reward or (config.actor.use_kl_loss and updates_actor):
            with meter.time("ref"):
                batch = workers.add_ref_log_probs(batch)
        if "critic" in workers.facts:
            with meter.time("values"):
                batch = workers.add_values(batch)
        with meter.time("adv"):
            batch = add_advantages(self.rewards.add_to(batch, meter), config.algorithm)
        if "critic" in workers.facts:
            with meter.time("update_critic"):
                meter |= workers.update_critic(batch, learning_rate(config.critic.optim, step, self.total_steps))
        seen = batch
        if batch.old_log_probs is None and not (updates_actor and workers.rows_with_gradient(batch).any()):
            with meter.time("old_log_prob"):  # No update will compute a row, so one group gives the entropy and gap.
                seen = workers.add_old_log_probs(batch.take(batch.groups == batch.groups[0]))
        if updates_actor:
            with meter.time("update_actor"):
                metrics, computed = workers.update_actor(
                    batch, learning_rate(config.actor.optim, step, self.total_steps)
                )
            meter |= metrics
            seen = computed or seen
        meter |= batch_metrics(batch) | policy_metrics(seen)
