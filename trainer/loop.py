"""The training loop."""

import logging

from config.errors import StopError
from config.schema import Config
from trainer.dumps import dump, records
from trainer.log_dispatch import Loggers
from trainer.meter import Meter
from trainer.metrics import episode_metrics, speed_metrics
from trainer.run_folder import RunFolder
from trainer.source import Source
from trainer.step import Algorithm
from trainer.validation import Validator
from trainer.worker_group import Workers

log = logging.getLogger("tandem")


class Trainer:
    def __init__(
        self,
        config: Config,
        workers: Workers,
        source: Source,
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
        self.algorithm = Algorithm(config, workers, source.order.total_steps)
        self.step = 0
        """The last step that was finished."""

    @property
    def is_finished(self) -> bool:
        return self.step == self.source.order.total_steps or self.source.order.is_used_up

    def fit(self) -> None:
        try:
            if self.config.trainer.val_before_train and (metrics := self.validator.run(0)):
                self.loggers.log(0, metrics)
            while not self.is_finished:
                meter = self._train()
                try:
                    self._save_and_validate(meter)
                finally:
                    self.loggers.log(self.step, {"training/global_step": self.step, **meter})
        except StopError as error:
            if not self.step:
                raise
            self._save()
            raise StopError(
                f"{error}\nThe model of step {self.step} is in {self.run_folder.model_at(self.step)}"
            ) from None
        log.info("The trained model is in %s", self.run_folder.model_at(self.step))

    def _train(self) -> Meter:
        meter, step = Meter(), self.step + 1
        with self.workers.tracing(step, self.run_folder.traces), meter.time("step"):
            episodes = self.source.next(meter)
            if (trainable := episodes.trainable).any():
                self.algorithm.learn(episodes.where(trainable), step, meter)
            if folder := self.config.trainer.rollout_data_dir:
                with meter.time("dump_rollout_generations"):
                    dump(records(episodes, self.source.prompts, step), folder, step)
            meter |= episode_metrics(episodes, self.config) | self.workers.status()
        meter |= speed_metrics(episodes, meter, self.workers.count)
        self.step = step
        return meter

    def _save_and_validate(self, meter: Meter) -> None:
        trainer = self.config.trainer
        if self.is_finished or self._is_due(trainer.save_freq):
            with meter.time("save_checkpoint"):
                self._save()
        if self._is_due(trainer.test_freq):
            with meter.time("testing"):
                meter |= self.validator.run(self.step)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and every > 0 and (self.is_finished or self.step % every == 0)

    def _save(self) -> None:
        if not (target := self.run_folder.model_at(self.step)).exists():
            self.workers.export_actor(target)
        if keep := self.config.trainer.max_actor_ckpt_to_keep:
            self.run_folder.keep_newest_models(keep)
