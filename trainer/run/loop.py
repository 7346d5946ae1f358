"""The training loop."""

import random

import numpy as np

from config.errors import RunError, StopError
from config.schema import Config
from trainer.algorithms.policy_gradient import Algorithm
from trainer.algorithms.sft import FileSource, Imitation, LossValidator
from trainer.cluster.stop_signals import StoppedError
from trainer.cluster.workers import Workers
from trainer.console.bars import bar
from trainer.episodes.source import Source
from trainer.evaluation.validation import Validator
from trainer.monitoring.health import Health
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import speed_metrics
from trainer.monitoring.recorder import Recorder
from trainer.run.checkpointer import Checkpointer
from trainer.storage.checkpoint import Progress
from trainer.storage.run_folder import RunFolder


class Trainer:
    def __init__(
        self,
        config: Config,
        workers: Workers,
        source: Source | FileSource,
        algorithm: Algorithm | Imitation,
        validator: Validator | LossValidator,
        checkpointer: Checkpointer,
        loggers: LoggerGroup,
        run_folder: RunFolder,
        progress: Progress,
    ) -> None:
        self.config = config
        self.workers = workers
        self.source = source
        self.validator = validator
        self.checkpointer = checkpointer
        self.loggers = loggers
        self.run_folder = run_folder
        self.algorithm = algorithm
        self.health = Health(config)
        self.recorder = Recorder(config, run_folder, source.prompts, source.order.total_steps)
        self.progress = progress
        """As of the last step that was finished."""
        source.order.drawn = progress.prompts_drawn

    @property
    def is_finished(self) -> bool:
        return self.source.order.ends_at(self.progress)

    def fit(self) -> None:
        try:
            if not self.run_folder.has_logged(self.progress.step):
                self._validate_and_log(Meter(self.progress.metrics))
            with bar("training", self.source.order.share_done(self.progress)) as show:
                while not self.is_finished:
                    meter = self._train()
                    if self.is_finished or self.checkpointer.is_due(self.progress.step):
                        with meter.time("save_checkpoint"):
                            self.checkpointer.start(self.progress)
                    self._validate_and_log(meter)
                    show(self.source.order.share_done(self.progress))
        except StoppedError as error:
            if not (step := self.progress.step):
                raise
            if not self.checkpointer.save(self.progress):  # Then another start would only do the same again.
                raise RunError(
                    f"{error} Step {step} is not saved: see trainer.save_freq, or a warning above."
                ) from None
            raise StoppedError(f"{error} Step {step} is saved. Start again to go on.") from None
        except StopError as error:
            if not self.progress.step:
                raise
            model = self.checkpointer.save_with_model(self.progress)
            raise StopError(f"{error}\nThe model of step {self.progress.step} is in {model}") from None
        with bar("saving the model"):
            self.checkpointer.save_with_model(self.progress)

    def _train(self) -> Meter:
        meter, step = Meter(), self.progress.step + 1
        self.workers.stop.check()
        seed_plugins(self.config.trainer.seed, step)
        with self.workers.tracing(step, self.run_folder.traces), meter.time("step"):
            episodes = self.source.next(meter)
            self.recorder.keep_episodes(episodes, step, self.algorithm.kl_coefficient, meter)
            trainable = episodes.where(episodes.trainable)
            learnt = self.algorithm.learn(trainable, step, meter) if len(trainable) else None
            self.recorder.keep_samples(episodes, learnt, step)
            self.source.report(episodes, meter)
            meter |= self.workers.status()
        meter |= speed_metrics(episodes, meter, self.workers.count) | {"training/global_step": step}
        self.health.observe(episodes, meter)
        self.progress = Progress(
            step, self.source.order.drawn, self.algorithm.kl_coefficient, meter.plain(), self.source.backlog
        )
        return meter

    def _validate_and_log(self, meter: Meter) -> None:
        """If the run stops in here, the next start does it again."""
        step, trainer = self.progress.step, self.config.trainer
        is_due = trainer.test_freq > 0 and (self.is_finished or step % trainer.test_freq == 0)
        is_due |= self.config.supervised and self.is_finished
        if is_due if step else trainer.val_before_train:
            with meter.time("testing"):
                metrics = self.validator.run(step)
            self.checkpointer.keep_if_best(step, metrics)
            meter = Meter(meter | metrics) if step or metrics else Meter()
        if meter:
            self.loggers.log(step, meter)


def seed_plugins(seed: int, step: int) -> None:
    """Tandem draws nothing from the global generators, but a user's estimator may."""
    random.seed(f"{seed}/{step}")
    np.random.seed(random.getrandbits(32))
