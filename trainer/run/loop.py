"""The training loop, which is the same for every algorithm."""

import random
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from config.errors import DivergedError, RunError, StopError
from config.log import log
from config.schema import TrainerConfig
from rollout.batch import Batch
from single_controller.base.errors import WorkerError
from trainer.algorithms.base import Algorithm, Schedule
from trainer.cluster.profiler import Profiler
from trainer.cluster.stop_signals import StoppedError
from trainer.console.bars import bar
from trainer.curriculum.order import RunLength
from trainer.episodes.source import Source
from trainer.evaluation.validation import Validator
from trainer.monitoring.callbacks import Callbacks
from trainer.monitoring.health import HealthMonitor
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import speed_metrics
from trainer.monitoring.recorder import Recorder
from trainer.run.checkpointer import Checkpointer
from trainer.storage.checkpoint import Progress


@dataclass
class Trainer:
    """The loop that takes episodes from a source, lets the algorithm learn from them, and saves,
    validates and logs."""

    config: TrainerConfig
    length: RunLength
    source: Source
    algorithm: Algorithm
    validator: Validator
    checkpointer: Checkpointer
    recorder: Recorder
    profiler: Profiler
    health: HealthMonitor
    loggers: LoggerGroup
    callbacks: Callbacks
    devices: int

    def __post_init__(self) -> None:
        self._snapshot = self.source.snapshot
        """The loop's only state, as of the last finished step. The source's may be ahead."""

    @property
    def progress(self) -> Progress:
        return self._snapshot.progress

    def fit(self, has_logged_start: bool) -> None:
        """Train to the end.

        If anything ends the run early, save the last finished step first, if that is possible.
        """
        self._updates_at_progress = self.algorithm.models.updates
        try:
            self._run_steps(has_logged_start)
        except StoppedError as error:
            step = self.progress.step
            if not step:
                raise
            # Without a checkpoint, another start would only do the same again.
            if not self.checkpointer.save(self._snapshot):
                raise RunError(
                    f"{error} Step {step} is not saved: see trainer.save_freq, or a warning above."
                ) from None
            raise StoppedError(f"{error} Step {step} is saved. Start again to go on.") from None
        except StopError as error:
            if not self.progress.step:
                raise
            model = self.checkpointer.save_with_model(self._snapshot)
            raise StopError(
                f"{error}\nThe model of step {self.progress.step} is in {model}"
            ) from None
        except DivergedError as error:
            raise DivergedError(f"{error}\n{self.checkpointer.last_sound()}") from None
        except Exception as error:
            # After a worker's failure, this works only if that worker was a separate replica's.
            if self._save_after_crash() and not isinstance(error, WorkerError):
                log.info(
                    "Step %d is saved. Once the error below is mended, start again to go on.",
                    self.progress.step,
                )
            raise
        with bar("saving the model"):
            self.checkpointer.save_with_model(self._snapshot)

    def _save_after_crash(self) -> bool:
        # The weights must still be those of that step, and a second failure must not hide the
        # first.
        if self.progress.step and self.algorithm.models.updates == self._updates_at_progress:
            with suppress(Exception):
                return self.checkpointer.save(self._snapshot)
        return False

    def _run_steps(self, has_logged_start: bool) -> None:
        if not has_logged_start and (meter := self._with_validation(Meter(self.progress.metrics))):
            self.loggers.log(self.progress.step, meter)
        with bar("training", self.length.fraction_done(self.progress)) as show:
            while not self._is_finished:
                if self._conclude(*self._step()):
                    log.info("A callback has ended the run after step %d.", self.progress.step)
                    return
                self.health.require_learning(self._is_finished)
                show(self.length.fraction_done(self.progress))

    def _conclude(self, episodes: Batch, meter: Meter) -> bool:
        """Save and validate if that is due, call the callbacks, and log.

        Return whether one has asked to stop.

        If the run stops before the step is logged, the next start validates and logs it.
        """
        if self._is_finished or self.checkpointer.is_due(self.progress.step):
            with meter.time("save_checkpoint"):
                self.checkpointer.start(self._snapshot)
        step = self.callbacks.after_step(self.progress.step, episodes, self._with_validation(meter))
        if step.wants_save:
            self.checkpointer.start_on_request(self._snapshot)
        self.loggers.log(step.number, meter)
        return step.wants_stop

    def _step(self) -> tuple[Batch, Meter]:
        source, algorithm, models = self.source, self.algorithm, self.algorithm.models
        meter, step = Meter(), self.progress.step + 1
        models.stop.check()
        schedule = Schedule(step, self.length.expected_steps(self.progress))
        # With separate engines a sampler also draws during the update, so the two seeds must
        # differ.
        seed_plugins(self.config.seed, step, "/prompts")
        with self.profiler.tracing(step), meter.time("step"):
            meter["training/epoch"] = self.length.epoch(self.progress)
            episodes = source.next(meter)
            self.recorder.keep_episodes(
                episodes,
                step,
                schedule.total_steps,
                algorithm.state_dict().get("kl_coefficient"),
                meter,
            )
            # A sampler may have drawn any count of numbers meanwhile.
            seed_plugins(self.config.seed, step)
            trainable = episodes.where(episodes.trainable)
            # From here on the weights may change, so the step must be finished.
            models.stop.check()
            with_advantages = (
                algorithm.learn(trainable, schedule, meter) if len(trainable) else None
            )
            # An error in the bookkeeping below must not cost the update.
            self._finish_step(meter)
            self.recorder.keep_samples(episodes, with_advantages, step)
            self.recorder.keep_never_solved(self._snapshot)
            meter |= source.metrics(episodes) | models.status()
        meter |= speed_metrics(episodes, meter, self.devices) | {"training/global_step": step}
        self.health.observe(episodes, meter)
        self._finish_step(meter)
        return episodes, meter

    def _finish_step(self, meter: Meter) -> None:
        models = self.algorithm.models
        progress = replace(
            self.source.snapshot.progress,
            kl_coefficient=self.algorithm.state_dict().get("kl_coefficient"),
            metrics=meter.plain(),
            weight_version=models.actor.version,
        )
        self._snapshot = replace(self.source.snapshot, progress=progress)
        self._updates_at_progress = models.updates

    def _with_validation(self, meter: Meter) -> Meter:
        """Validate if that is due, and add the metrics to the meter."""
        step = self.progress.step
        if self._validation_is_due:
            with meter.time("testing"):
                metrics = self.validator.run(step)
            self.checkpointer.keep_if_best(step, metrics)
            # There are no validation rows, so there is nothing to log before step 1.
            if not step and not metrics:
                return Meter()
            meter |= metrics
        return meter

    @property
    def _is_finished(self) -> bool:
        return self.length.ends_at(self.progress)

    @property
    def _validation_is_due(self) -> bool:
        step, frequency = self.progress.step, self.config.test_freq
        if not step:
            return self.config.val_before_train
        if self._is_finished:
            return (
                frequency > 0 or self.config.val_before_train or self.validator.always_runs_at_end
            )
        return frequency > 0 and step % frequency == 0


def seed_plugins(seed: int, step: int, phase: str = "") -> None:
    """Seed the global random generators.

    Tandem uses none of them, but a user's sampler or estimator may.
    """
    random.seed(f"{seed}/{step}{phase}")
    np.random.seed(random.getrandbits(32))
