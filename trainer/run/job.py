"""A training job: where it starts, how its parts are connected, and how it goes on after a worker
has failed."""

import os
import uuid
from dataclasses import dataclass

from config.errors import TemporaryError, raise_problems
from config.log import log
from config.schema import Config
from reward.client import RewardClient
from single_controller.base.errors import MissingDevicesError, WorkerError
from trainer.algorithms.base import Algorithm, OnlineAlgorithm
from trainer.algorithms.registry import algorithm_class, roles_of
from trainer.cluster.profiler import Profiler
from trainer.cluster.start import Workers, start_workers
from trainer.cluster.stop_signals import StopSignals
from trainer.curriculum.base import Curriculum
from trainer.curriculum.order import RunLength
from trainer.curriculum.stack import build_curriculum
from trainer.data.demonstrations import DemonstrationSet
from trainer.data.prompts import PromptSet
from trainer.episodes.backlog import read_snapshot
from trainer.episodes.environment import Environment, start_environment
from trainer.episodes.scheduler import Scheduler
from trainer.episodes.source import DemonstrationSource, Source
from trainer.evaluation.validation import LossValidator, RolloutValidator, Validator
from trainer.memory.out_of_memory import OutOfMemoryError
from trainer.memory.workload import Workload
from trainer.monitoring.callbacks import Callbacks
from trainer.monitoring.health import HealthMonitor
from trainer.monitoring.history import History, summary
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.recorder import Recorder
from trainer.monitoring.warning_log import WarningLog
from trainer.run.changes import (
    RunInputs,
    announce_resume,
    changes_since,
    require_same_run,
    with_earlier_split,
)
from trainer.run.checkpointer import Checkpointer
from trainer.run.loop import Trainer, seed_plugins
from trainer.run.model_check import check_engine, explained_gap
from trainer.run.recovery import Recovery
from trainer.storage.checkpoint import Checkpoint, Progress
from trainer.storage.resume import (
    fingerprint,
    newest_checkpoint,
    resume_problems,
    starting_checkpoint,
)
from trainer.storage.run_folder import RunFolder
from trainer.storage.snapshot import Snapshot
from workers.colocated import ColocatedWorker
from workers.roles import trained_roles


@dataclass
class Job:
    """A job holds all that outlasts a group of workers.

    To resume or recover, it starts new ones from a checkpoint.
    """

    config: Config
    training_rows: PromptSet
    validation_rows: PromptSet
    pool: RewardClient
    folder: RunFolder
    stop: StopSignals
    worker_class: type[ColocatedWorker]

    def __post_init__(self) -> None:
        roles = roles_of(self.config)
        # This downloads each once, not on every rank.
        folders = {name: role.folder() for name, role in roles.items()}
        self.fingerprints = {name: fingerprint(folders[name]) for name in trained_roles(roles)}
        self.start = starting_checkpoint(
            self.config, self.folder.checkpoints, list(self.fingerprints), self._is_finished
        )
        if self.start:
            splits = with_earlier_split(
                self.start, self.config, self.training_rows, self.validation_rows
            )
            self.training_rows, self.validation_rows = splits
        self.inputs = RunInputs.of(self.config, self.training_rows, self.validation_rows)
        self.is_continued = bool(self.start and self.start.folder.parent.samefile(self.folder.path))
        earlier_id = self.start.record.run_id if self.start and self.is_continued else None
        self.run_id = earlier_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self.finished_step = _progress_of(self.start).step

    def run(self, warnings: WarningLog) -> None:
        if self.start:
            changes = changes_since(self.start, self.config, self.inputs)
            if self._is_finished(self.start):
                require_same_run(self.start, changes)
                step = self.finished_step
                log.info(
                    "This run has finished, at step %d. Its model is in %s",
                    step,
                    self.folder.model_at(step),
                )
                return
            raise_problems(resume_problems(self.start, self.config, self.fingerprints))
            announce_resume(self.start, self.config, changes)
        is_deliberate = self.config.trainer.resume_mode == "resume_path"
        if self.is_continued:
            self.folder.rewind(self.finished_step, self.run_id, is_deliberate)
        else:
            self.folder.rewind(None, self.run_id, forked_at=self.finished_step)
        warnings.write_to(self.folder, self.is_continued)
        with LoggerGroup(self.config, self.folder, self.run_id) as loggers:
            self._train_and_recover(loggers)
        if not self.config.trainer.val_only:
            log.info(
                "%s",
                "\n".join(
                    summary(History.of(self.folder.path), self.folder.model_at(self.finished_step))
                ),
            )

    def _train_and_recover(self, loggers: LoggerGroup) -> None:
        recovery, checkpoint = Recovery(self.config.trainer.max_restarts), self.start
        while True:
            try:
                return self._train_on_new_workers(checkpoint, loggers)
            except MissingDevicesError as error:
                if not recovery.restarts:
                    raise
                raise TemporaryError(f"No replacement has come. {error}") from None
            except WorkerError as error:
                self.stop.check()
                newest = newest_checkpoint(self.folder.path, list(self.fingerprints))
                has_saved = newest and all(map(newest.holds_weights_of, self.fingerprints))
                checkpoint = newest if has_saved else self.start
                saved_step = _progress_of(checkpoint).step
                if isinstance(error, OutOfMemoryError):
                    self.config = recovery.with_less_memory(error, saved_step)
                else:
                    recovery.allow(error, self.finished_step, saved_step)
            loggers.restarts = recovery.restarts
            self.folder.rewind(saved_step if has_saved or self.is_continued else None, self.run_id)
            loggers.rewind()

    def _train_on_new_workers(self, checkpoint: Checkpoint | None, loggers: LoggerGroup) -> None:
        config, folder, progress = self.config, self.folder, _progress_of(checkpoint)
        # A mistake in a user's sampler should not wait for the workers to start.
        restored = None if config.trainer.val_only else self._restored(checkpoint)
        with start_workers(
            config, roles_of, folder.logs, self.stop, self._workload(), self.worker_class
        ) as workers:
            models = workers.models
            assert models
            # While a lost node is away, the cluster could not tell how many GPUs a node has.
            per_node = workers.group.world_size // config.trainer.nnodes
            self.config = workers.config.with_values({"trainer.n_gpus_per_node": per_node})
            if checkpoint:
                models.load_checkpoint(checkpoint, config.trainer.val_only)
            check_engine(workers, self.training_rows or self.validation_rows)
            environment = None
            if workers.generator:
                environment = start_environment(
                    workers, self.training_rows, self.pool, algorithm_class(config).needs_signal
                )
            validator = self._validator(workers, environment, loggers)
            if not restored:
                return loggers.log(progress.step, validator.run(progress.step))
            length = self._length()
            algorithm = algorithm_class(config)(config, models)
            if progress.kl_coefficient is not None:
                algorithm.load_state_dict({"kl_coefficient": progress.kl_coefficient})
            trainer = Trainer(
                config.trainer,
                length,
                self._source(algorithm, workers, environment, *restored),
                algorithm,
                validator,
                Checkpointer(
                    config,
                    models,
                    folder,
                    self.run_id,
                    self.fingerprints,
                    self.inputs,
                    progress.step,
                ),
                Recorder(folder.trainer_config, folder, self.training_rows, config.rollout.n),
                Profiler(config, workers.group, folder.traces),
                HealthMonitor(
                    config, explained_gap(config, models.actor.info.is_fp32), algorithm.needs_signal
                ),
                loggers,
                Callbacks(config.trainer.callbacks, self.training_rows),
                workers.devices,
            )
            try:
                with self.stop.deferred():
                    return trainer.fit(has_logged_start=folder.has_logged(progress.step))
            finally:
                self.finished_step = max(self.finished_step, trainer.progress.step)

    def _validator(
        self, workers: Workers, environment: Environment | None, loggers: LoggerGroup
    ) -> Validator:
        if environment and workers.generator:
            held_out = environment.for_evaluation(
                self.validation_rows, self.config.rollout.val_kwargs
            )
            return RolloutValidator(
                self.folder.trainer_config, workers.generator, held_out, loggers
            )
        assert workers.models and isinstance(self.validation_rows, DemonstrationSet)
        return LossValidator(
            workers.models, self.validation_rows, self.config.data.train_batch_size
        )

    def _source(
        self,
        algorithm: Algorithm,
        workers: Workers,
        environment: Environment | None,
        start: Snapshot,
        curriculum: Curriculum,
    ) -> Source:
        config, rows = self.config, self.training_rows
        if isinstance(rows, DemonstrationSet):
            return DemonstrationSource(rows, curriculum, config.data.train_batch_size, start)
        assert workers.generator and environment and isinstance(algorithm, OnlineAlgorithm)
        return Scheduler(
            config.mode,
            self._length(),
            curriculum,
            environment,
            workers.generator,
            lambda: algorithm.models.actor.version,
            algorithm.prepare,
            start,
        )

    def _restored(self, checkpoint: Checkpoint | None) -> tuple[Snapshot, Curriculum]:
        config = self.config
        rows = self.training_rows
        start = Snapshot()
        if checkpoint:
            changes = changes_since(checkpoint, config, self.inputs)
            start = read_snapshot(checkpoint, config, rows, changes)
        if config.data.sampler.class_path:
            seed_plugins(config.trainer.seed, 0)
        return start, build_curriculum(config, rows, start)

    def _workload(self) -> Workload:
        if self.config.trainer.val_only:
            return Workload()
        return Workload(self.training_rows.mean_length)

    def _length(self) -> RunLength:
        config = self.config
        return RunLength(len(self.training_rows), config.data.train_batch_size, config.trainer)

    def _is_finished(self, checkpoint: Checkpoint) -> bool:
        """Return whether nothing is left to do.

        A run can also be stopped between its last step and its export.
        """
        record, step = checkpoint.record, checkpoint.record.progress.step
        is_this_run = (
            checkpoint.folder.parent.samefile(self.folder.path)
            and record.fingerprints == self.fingerprints
        )
        if (
            not is_this_run
            or self.config.trainer.val_only
            or not self._length().ends_at(record.progress)
        ):
            return False
        return self.folder.model_at(step).exists() and self.folder.has_logged(step)


def _progress_of(checkpoint: Checkpoint | None) -> Progress:
    return checkpoint.record.progress if checkpoint else Progress()
