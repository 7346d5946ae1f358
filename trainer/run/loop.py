"""The training loop, which is the same for every algorithm."""

import json
import random
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from config.errors import DivergedError, RunError, StopError, UserError
from config.log import log
from rollout.batch import Batch
from single_controller.base.errors import WorkerError
from tandem_internal.step import Step
from trainer.algorithms.base import Algorithm, Schedule, Setup
from trainer.cluster.profiler import tracing
from trainer.cluster.stop_signals import StoppedError
from trainer.console.bars import bar
from trainer.console.time_left import TimeLeft
from trainer.episodes.source import Source
from trainer.monitoring.callbacks import Callbacks
from trainer.monitoring.health import HealthMonitor
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import speed_metrics
from trainer.run.checkpointer import Checkpointer
from trainer.run.model_check import explained_gap
from trainer.storage.checkpoint import Progress


class Trainer:
    """The loop that lets an algorithm learn from each batch, and saves, validates and logs."""

    def __init__(
        self, setup: Setup, algorithm: Algorithm, source: Source, checkpointer: Checkpointer
    ) -> None:
        config = setup.config
        self.setup = setup
        self.algorithm = algorithm
        self.source = source
        self.checkpointer = checkpointer
        self.config = config.trainer
        self.models = algorithm.models
        self.recorder = setup.recorder
        gap = explained_gap(config, algorithm.actor.info.is_fp32)
        self.health = HealthMonitor(config, gap, algorithm.needs_signal)
        self.callbacks = Callbacks(config.trainer.callbacks, self.recorder.training)
        self._snapshot = source.snapshot
        """The loop's only state, as of the last finished step. The source's may be ahead."""
        self._updates_at_snapshot = 0

    @property
    def progress(self) -> Progress:
        return self._snapshot.progress

    def fit(self) -> None:
        """Train to the end. If anything ends the run early, try to save the last finished step."""
        try:
            self._run_steps()
        except StoppedError as error:
            step = self.progress.step
            if not self._holds_a_finished_step:
                raise
            # Without a checkpoint, another start would only do the same again.
            if not self.checkpointer.save(self._snapshot):
                raise RunError(
                    f"{error} Step {step} is not saved: see trainer.save_freq, or a warning above."
                ) from None
            raise StoppedError(f"{error} Step {step} is saved. Start again to go on.") from None
        except StopError as error:
            if not self._holds_a_finished_step:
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

    def _run_steps(self) -> None:
        # A run that has stopped between saving a step and logging it validates and logs it now.
        is_logged = self.setup.folder.has_logged(self.progress.step)
        if not is_logged and (meter := self._with_validation(Meter(self.progress.metrics))):
            self.setup.loggers.log(self.progress.step, meter)
        time_left = TimeLeft(self._fraction_done)
        with bar("training", self._fraction_done) as show:
            while not self._is_finished:
                meter = Meter()
                episodes, trained = self._step(meter)
                step = self._conclude(episodes, trained, meter)
                seconds_left = time_left.after_step(self._fraction_done)
                self.setup.loggers.log(step.number, meter, seconds_left)
                if step.wants_stop:
                    log.info("A callback has ended the run after step %d.", self.progress.step)
                    return
                self.health.require_learning(self._is_finished)
                show(self._fraction_done)

    def _step(self, meter: Meter) -> tuple[Batch, Batch | None]:
        """Get a batch, learn and measure. Return its episodes, and those with advantages."""
        self.models.stop.check()
        step = self.progress.step + 1
        schedule = Schedule(step, self.setup.length.expected_steps(self.progress))
        # With separate engines a sampler also draws during the update, so the seeds must differ.
        seed_plugins(self.config.seed, step, "/prompts")
        trace = tracing(self.setup.config, self.models.worker_group, self.setup.folder.traces, step)
        with trace, meter.time("step"):
            meter["training/epoch"] = self.setup.length.epoch(self.progress)
            episodes = self.source.next(meter)  # This is where the engines get the new weights.
            episodes = self.algorithm.prepare(episodes, self.setup, meter)
            state = _state_of(self.algorithm)
            self.recorder.keep_for_replay(episodes, step, schedule.total_steps, state, meter)
            with self.recorder.dumping_on_failure(episodes, step):
                learned = learn(self.algorithm, episodes, schedule, self.config.seed, meter)
            # An error in the bookkeeping below must not cost the update.
            self._take_snapshot(meter)
            # An algorithm that needs no signal reads no advantages, so the report shows none.
            trained = learned if self.algorithm.needs_signal else None
            self.recorder.keep_step(episodes, trained, self.source.dropped, meter, step)
            self.recorder.keep_never_solved(self._snapshot)
            meter |= self.source.metrics(episodes) | self.models.status()
        own_devices = self.setup.generator.own_devices if self.setup.generator else 0
        meter |= speed_metrics(episodes, meter, self.models.worker_group.world_size + own_devices)
        meter["training/global_step"] = step
        self.health.observe(episodes, meter)
        self._take_snapshot(meter)  # A checkpoint keeps the step's metrics, which are now complete.
        return episodes, trained

    def _conclude(self, episodes: Batch, trained: Batch | None, meter: Meter) -> Step:
        """Save, then validate and call the callbacks, so that neither of those loses the step."""
        if self._is_finished or self.checkpointer.is_due(self.progress.step):
            with meter.time("save_checkpoint"):
                self.checkpointer.start(self._snapshot)
        meter = self._with_validation(meter)
        step = self.callbacks.after_step(self.progress.step, episodes, trained, meter)
        if step.wants_save:
            self.checkpointer.start_on_request(self._snapshot)
        return step

    def _take_snapshot(self, meter: Meter) -> None:
        """Make this step the one that a checkpoint saves."""
        progress = replace(
            self.source.snapshot.progress,
            algorithm_state=_state_of(self.algorithm),
            metrics=meter.plain(),
            weight_version=self.models.actor.version,
        )
        self._snapshot = replace(self.source.snapshot, progress=progress)
        self._updates_at_snapshot = self.models.updates

    @property
    def _holds_a_finished_step(self) -> bool:
        """Whether there is a step to save. Within an update, the weights are no step's."""
        return bool(self.progress.step) and self.models.updates == self._updates_at_snapshot

    def _save_after_crash(self) -> bool:
        if self._holds_a_finished_step:
            with suppress(Exception):  # A second failure must not hide the first.
                return self.checkpointer.save(self._snapshot)
        return False

    def _with_validation(self, meter: Meter) -> Meter:
        """Validate if that is due, and add the metrics to the meter."""
        step = self.progress.step
        if self._validation_is_due:
            with meter.time("testing"):
                metrics = self.algorithm.validate(self.setup, step)
            self.checkpointer.keep_if_best(step, metrics)
            # There are no validation rows, so there is nothing to log before step 1.
            if not step and not metrics:
                return Meter()
            meter |= metrics
        return meter

    @property
    def _fraction_done(self) -> float:
        return self.setup.length.fraction_done(self.progress)

    @property
    def _is_finished(self) -> bool:
        return self.setup.length.ends_at(self.progress)

    @property
    def _validation_is_due(self) -> bool:
        step, frequency = self.progress.step, self.config.test_freq
        if not step:
            return self.config.val_before_train
        if self._is_finished:
            is_wanted = frequency > 0 or self.config.val_before_train
            return is_wanted or self.algorithm.always_validates_at_end
        return frequency > 0 and step % frequency == 0


def learn(
    algorithm: Algorithm, episodes: Batch, schedule: Schedule, seed: int, meter: Meter
) -> Batch | None:
    """Let the algorithm learn from the episodes that have a token to train, if any has.

    Return them if it has given them advantages.
    """
    seed_plugins(seed, schedule.step)  # A sampler may have drawn any count of numbers meanwhile.
    algorithm.models.stop.check()  # From here on the weights may change, so the step must finish.
    trainable = episodes.where(episodes.trainable)
    learned = algorithm.learn(trainable, schedule, meter) if len(trainable) else None
    if unfinished := [name for name, model in algorithm.models.items() if model.update]:
        raise UserError(
            f"`learn` has left the {unfinished[0]}'s update open. End it with optim_step."
        )
    return learned if learned and learned.advantages is not None else None


def _state_of(algorithm: Algorithm) -> dict[str, Any]:
    """Return a copy of the state as a checkpoint will hold it, so later steps cannot change it."""
    state = algorithm.state_dict()
    stored = json.loads(json.dumps(state, default=str, skipkeys=True))
    if repr(stored) != repr(state):
        raise UserError(
            f"A checkpoint would not give back {type(algorithm).__name__}.state_dict() as it is. "
            "Use only Python's own numbers, texts, lists, and dicts whose keys are texts."
        )
    return stored


def seed_plugins(seed: int, step: int, phase: str = "") -> None:
    """Seed the global random generators.

    Tandem uses none of them, but a user's sampler or estimator may.
    """
    random.seed(f"{seed}/{step}{phase}")
    np.random.seed(random.getrandbits(32))
