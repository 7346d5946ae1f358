"""A training job: where it starts, how its parts connect, and how it outlives a failed worker."""

import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from config.errors import TemporaryError, UserError, raise_problems
from config.log import log
from config.schema import Config
from config.schema.environments import split_key
from config.show import without_secrets
from single_controller.base.errors import MissingDevicesError, WorkerError
from trainer.algorithms.base import Algorithm, Setup
from trainer.algorithms.registry import algorithm_class, roles_of
from trainer.checks.inputs import RewardClients
from trainer.cluster.start import Workers, start_workers
from trainer.cluster.stop_signals import StopSignals
from trainer.curriculum.base import Curriculum
from trainer.curriculum.order import RunLength
from trainer.curriculum.stack import build_curriculum
from trainer.data.mixed_rows import MixedRows
from trainer.episodes.environment import start_environments
from trainer.episodes.places import own_snapshot, starting_snapshot
from trainer.memory.out_of_memory import OutOfMemoryError
from trainer.memory.workload import Workload
from trainer.monitoring.history import History, summary
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.warning_log import WarningLog
from trainer.run.changes import (
    announce_resume,
    changes_in,
    changes_since,
    earlier_names,
    require_same_run,
)
from trainer.run.checkpointer import Checkpointer
from trainer.run.digests import input_digests
from trainer.run.earlier_split import held_out_fields, with_earlier_split
from trainer.run.loop import Trainer, seed_plugins
from trainer.run.model_check import check_engine
from trainer.run.provenance import ProvenanceRecorder
from trainer.run.recovery import Recovery
from trainer.storage.checkpoint import Checkpoint, CheckpointRecord, Progress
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
    training_rows: MixedRows
    validation_rows: MixedRows
    reward_clients: RewardClients
    folder: RunFolder
    stop: StopSignals
    worker_class: type[ColocatedWorker]

    def __post_init__(self) -> None:
        self.roles = roles = roles_of(self.config)
        # This downloads each once, not on every rank.
        folders = {name: role.folder() for name, role in roles.items()}
        self.fingerprints = {name: fingerprint(folders[name]) for name in trained_roles(roles)}
        self.start = starting_checkpoint(
            self.config, self.folder.checkpoints, list(self.fingerprints), self._is_finished
        )
        if self.start:
            self.training_rows, self.validation_rows = with_earlier_split(
                self.start, self.config, self.training_rows, self.validation_rows
            )
        self.inputs = input_digests(self.config, self.training_rows, self.validation_rows)
        self.is_continued = bool(self.start and self.start.folder.parent.samefile(self.folder.path))
        earlier_id = self.start.record.run_id if self.start and self.is_continued else None
        self.run_id = earlier_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self.finished_step = _progress_of(self.start).step

    def run(self, warnings: WarningLog, provenance: ProvenanceRecorder) -> None:
        if self.start:
            changes = changes_since(self.start, self.config, self.inputs)
            if self._is_finished(self.start):
                require_same_run(self.start, changes)
                log.info(
                    "This run has finished, at step %d. Its model is in %s",
                    self.finished_step,
                    self.folder.model_at(self.finished_step),
                )
                return
            raise_problems(resume_problems(self.start, self.config, self.roles, self.fingerprints))
            self._require_steps_left(changes)
            announce_resume(self.start, self.config, changes)
        is_deliberate = self.config.trainer.resume_mode == "resume_path"
        if self.is_continued:
            self.folder.rewind(self.finished_step, self.run_id, is_deliberate)
        else:
            self.folder.rewind(None, self.run_id, forked_at=self.finished_step)
        warnings.write_to(self.folder, self.is_continued)
        provenance.write(
            self.folder.path,
            self.config,
            {"training": self.training_rows, "validation": self.validation_rows},
            self.fingerprints,
            self.finished_step,
            self.is_continued,
        )
        with LoggerGroup(self.config, self.folder, self.run_id) as loggers:
            self._train_and_recover(loggers)
        if not self.config.trainer.val_only:
            model = self.folder.model_at(self.finished_step)
            log.info("%s", "\n".join(summary(History.of(self.folder.path), model)))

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
        config = self.config
        start, curricula = Snapshot(_progress_of(checkpoint)), {}
        # A mistake in a user's sampler should not wait for the workers to start.
        if not config.trainer.val_only:
            start = self._starting_snapshot(checkpoint)
            curricula = self._curricula(start)
        workload = Workload(self.training_rows.longest_mean) if curricula else Workload()
        with start_workers(
            config, roles_of, self.folder.logs, self.stop, workload, self.worker_class
        ) as workers:
            algorithm, setup = self._connect(workers, checkpoint, start.progress, loggers)
            if not curricula:
                loggers.log(start.step, algorithm.validate(setup, start.step))
                return
            algorithm.load_state_dict(start.progress.algorithm_state)
            record = CheckpointRecord(
                self.run_id,
                start.progress,
                self.fingerprints,
                {},
                without_secrets(config),
                self.inputs,
                **held_out_fields(config, self.validation_rows),
            )
            checkpointer = Checkpointer(config.trainer, algorithm.models, self.folder, record)
            trainer = Trainer(
                setup, algorithm, algorithm.source(setup, curricula, start), checkpointer
            )
            try:
                with self.stop.deferred():
                    trainer.fit()
            finally:
                self.finished_step = max(self.finished_step, trainer.progress.step)
            self.finished_step = trainer.progress.step  # A callback may have ended a retry sooner.

    def _starting_snapshot(self, checkpoint: Checkpoint | None) -> Snapshot:
        config, inputs = self.config, self.inputs
        changes = changes_since(checkpoint, config, inputs) if checkpoint else {}
        names = earlier_names(checkpoint, config, inputs) if checkpoint else {}
        # Every key of a renamed environment would count as changed, and its data is the same.
        own_changes = {
            name: () if name in names else changes_in(name, changes)
            for name in config.by_environment
        }
        return starting_snapshot(checkpoint, config, self.training_rows, names, own_changes)

    def _curricula(self, start: Snapshot) -> dict[str, Curriculum]:
        curricula = {}
        for name, config in self.config.by_environment.items():
            if config.data.sampler.class_path:
                seed_plugins(config.trainer.seed, 0)
            if config.trains:
                rows = self.training_rows.by_environment[name]
                curricula[name] = build_curriculum(config, rows, own_snapshot(start, name))
        return curricula

    def _connect(
        self, workers: Workers, checkpoint: Checkpoint | None, start: Progress, loggers: LoggerGroup
    ) -> tuple[Algorithm, Setup]:
        """Give new workers their weights and their agents, and the algorithm its models."""
        config, rows = self.config, self.training_rows
        # While a lost node is away, the cluster could not tell how many GPUs a node has.
        per_node = workers.group.world_size // config.trainer.nnodes
        self.config = workers.config.with_values({"trainer.n_gpus_per_node": per_node})
        assert workers.models
        algorithm = algorithm_class(config)(config, workers.models)
        generator: Any = workers.generator
        setup = Setup(config, rows, self.validation_rows, self.folder, loggers, generator, {})
        algorithm.use_starting_weights(setup, start)
        if checkpoint:
            workers.models.load_checkpoint(checkpoint, config.trainer.val_only)
        check_engine(workers, (rows or self.validation_rows).first)
        if generator:
            started = start_environments(workers, rows, self.reward_clients, algorithm.needs_signal)
            setup = replace(setup, environments=started)
        return algorithm, setup

    @property
    def _length(self) -> RunLength:
        return RunLength.of(self.config, self.training_rows)

    def _require_steps_left(self, changes: Iterable[str]) -> None:
        """Raise if fewer environments have made the epochs so short that the run would just end."""
        is_changed = any(split_key(key)[0] for key in changes) and not self.config.trainer.val_only
        if is_changed and self.finished_step >= self._length.total_steps:
            raise UserError(
                f"With these environments the run has {self._length.total_steps} steps, and it is "
                f"at step {self.finished_step}. Raise trainer.total_epochs or "
                "trainer.total_training_steps."
            )

    def _is_finished(self, checkpoint: Checkpoint) -> bool:
        """Return whether nothing is left to do. A run can stop between last step and export."""
        record = checkpoint.record
        return (
            checkpoint.folder.parent.samefile(self.folder.path)
            and record.fingerprints == self.fingerprints
            and not self.config.trainer.val_only
            and self._length.ends_at(record.progress)
            and self.folder.model_at(record.progress.step).exists()
            and self.folder.has_logged(record.progress.step)
        )


def _progress_of(checkpoint: Checkpoint | None) -> Progress:
    return checkpoint.record.progress if checkpoint else Progress()
