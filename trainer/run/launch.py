"""Put a run together, from the cheapest check to the dearest, and take it apart again."""

import logging
import os
import uuid

from config.errors import TemporaryError, raise_problems
from config.schema import Config
from reward.pool import RewardPool
from rollout.models.files import is_available_offline
from single_controller.base.errors import MissingDevicesError, WorkerError
from trainer.algorithms.policy_gradient import Algorithm
from trainer.algorithms.sft import FileSource, Imitation, LossValidator
from trainer.checks.preflight import Preflight
from trainer.checks.settings import setting_notes
from trainer.cluster.launcher import connected
from trainer.cluster.node_checks import cluster_findings
from trainer.cluster.start import start_workers
from trainer.cluster.stop_signals import StopSignals
from trainer.cluster.workers import Workers
from trainer.console.findings import report_findings
from trainer.data.demonstrations import DemonstrationSet
from trainer.data.order import PromptOrder
from trainer.episodes.agents import start_agents
from trainer.episodes.partial import PartialRolloutSource
from trainer.episodes.reward_model import RewardModelScorer
from trainer.episodes.sampler import Sampler
from trainer.episodes.scoring import Scorer
from trainer.episodes.source import DynamicSamplingSource, Source
from trainer.evaluation.validation import Validator
from trainer.memory.out_of_memory import OutOfMemoryError
from trainer.memory.workload import Workload
from trainer.models import all_models, frozen_models, trained_models
from trainer.monitoring.history import History, summary
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.warning_log import WarningLog
from trainer.run.checkpointer import Checkpointer
from trainer.run.loop import Trainer
from trainer.run.recovery import Recovery
from trainer.run.replay import replay
from trainer.storage.checkpoint import Checkpoint, Progress
from trainer.storage.job_paths import with_persistent_paths
from trainer.storage.resume import announce_resume, fingerprint, newest_checkpoint, resume_problems, starting_checkpoint
from trainer.storage.run_folder import RunFolder
from workers.colocated import ColocatedWorker

log = logging.getLogger("tandem")


def launch(config: Config, worker_class: type[ColocatedWorker] = ColocatedWorker) -> None:
    config, stop = with_persistent_paths(config), StopSignals()
    with stop.handled():
        if config.trainer.replay_episodes:
            replay(config, worker_class)
        else:
            _train(config, stop, worker_class)


def _train(config: Config, stop: StopSignals, worker_class: type[ColocatedWorker]) -> None:
    with WarningLog(setting_notes(config)) as warnings, RewardPool(config.reward, idle=config.supervised) as pool:
        inputs = Preflight(config, pool)
        report_findings(inputs.findings(), shown=("data",))
        if not all(is_available_offline(model.settings.path) for model in all_models(config).values()):
            log.info("Checking the devices before the weights are downloaded.")
            report_findings(cluster_findings(config))
        with RunFolder(config) as folder:
            Job(config, inputs, pool, folder, stop, worker_class).run(warnings)


class Job:
    """What outlasts a group of workers."""

    def __init__(
        self,
        config: Config,
        inputs: Preflight,
        pool: RewardPool,
        folder: RunFolder,
        stop: StopSignals,
        worker_class: type[ColocatedWorker],
    ) -> None:
        self.config, self.inputs, self.pool, self.folder, self.stop = config, inputs, pool, folder, stop
        self.worker_class = worker_class
        models = trained_models(config)
        self.fingerprints = {role: fingerprint(model.folder()) for role, model in models.items()}
        for model in frozen_models(config).values():
            model.folder()  # Downloads it once, and not on every rank.
        self.start = starting_checkpoint(config, folder.checkpoints, list(models), self._is_finished)
        self.is_continued = bool(self.start and self.start.folder.parent.samefile(folder.path))
        own_id = self.start.record.run_id if self.start and self.is_continued else None
        self.run_id = own_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self.finished_step = _progress_of(self.start).step

    def run(self, warnings: WarningLog) -> None:
        if self.start:
            if self._is_finished(self.start):
                step = self.finished_step
                log.info("This run has finished, at step %d. Its model is in %s", step, self.folder.model_at(step))
                return
            raise_problems(resume_problems(self.start, self.config, self.fingerprints))
            announce_resume(self.start, self.config)
        is_deliberate = self.config.trainer.resume_mode == "resume_path"
        self.folder.rewind(self.finished_step if self.is_continued else None, self.run_id, is_deliberate)
        warnings.write_to(self.folder, self.is_continued)
        with connected(self.config), LoggerGroup(self.config, self.folder, self.run_id) as loggers:
            self._work_and_recover(loggers)
        if not self.config.trainer.val_only:
            log.info("%s", "\n".join(summary(History.of(self.folder.path), self.folder.model_at(self.finished_step))))

    def _work_and_recover(self, loggers: LoggerGroup) -> None:
        recovery, checkpoint = Recovery(self.config.trainer.max_restarts), self.start
        while True:
            try:
                return self._work(checkpoint, loggers)
            except MissingDevicesError as error:
                raise TemporaryError(f"No replacement has come. {error}") if recovery.restarts else error from None
            except WorkerError as error:
                self.stop.check()
                newest = newest_checkpoint(self.folder.path, list(self.fingerprints))
                is_own = newest and all(map(newest.holds_weights_of, self.fingerprints))
                checkpoint = newest if is_own else self.start
                if isinstance(error, OutOfMemoryError):
                    self.config = recovery.with_less_memory(error, _progress_of(checkpoint).step)
                else:
                    recovery.allow(error, self.finished_step, _progress_of(checkpoint).step)
            loggers.restarts = recovery.restarts
            self.folder.rewind(_progress_of(checkpoint).step if is_own or self.is_continued else None, self.run_id)

    def _work(self, checkpoint: Checkpoint | None, loggers: LoggerGroup) -> None:
        config, progress = self.config, _progress_of(checkpoint)
        with_critic, workload = "critic" in self.fingerprints, self._workload()
        with start_workers(config, with_critic, self.folder.logs, self.worker_class, workload) as workers:
            # While a lost node is away, the cluster could not tell how many GPUs a node has.
            per_node = {"trainer.n_gpus_per_node": workers.count // config.trainer.nnodes}
            self.config = workers.config.with_values(per_node)
            start_agents(workers, self.inputs.training)
            if checkpoint:
                workers.load_checkpoint(checkpoint)
            sampler = self._sampler(workers)
            validator = self._validator(sampler, loggers)
            if config.trainer.val_only:
                return loggers.log(progress.step, validator.run(progress.step))
            source, algorithm = self._source_and_algorithm(sampler, progress)
            checkpointer = Checkpointer(config, workers, self.folder, self.run_id, self.fingerprints, progress.step)
            trainer = Trainer(
                config, workers, source, algorithm, validator, checkpointer, loggers, self.folder, progress
            )
            workers.obey(self.stop)
            try:
                with self.stop.deferred():
                    return trainer.fit()
            finally:
                self.finished_step = max(self.finished_step, trainer.progress.step)

    def _sampler(self, workers: Workers) -> Sampler:
        model = RewardModelScorer(self.config, workers).score if "reward" in workers.facts else None
        return Sampler(self.config, workers, Scorer(self.config, self.pool, workers.check_alive, model))

    def _validator(self, sampler: Sampler, loggers: LoggerGroup) -> Validator | LossValidator:
        if isinstance(rows := self.inputs.validation, DemonstrationSet):
            return LossValidator(rows, sampler.workers, self.config.data.train_batch_size)
        return Validator(self.config, sampler, rows, loggers)

    def _source_and_algorithm(
        self, sampler: Sampler, progress: Progress
    ) -> tuple[Source, Algorithm] | tuple[FileSource, Imitation]:
        config, workers, order = self.config, sampler.workers, self._order()
        if isinstance(rows := self.inputs.training, DemonstrationSet):
            source = FileSource(rows, order, config.data.train_batch_size, progress.metrics)
            return source, Imitation(config, workers, order.total_steps)
        algorithm = Algorithm(config, workers, order.total_steps, progress.kl_coefficient)
        if config.rollout.partial.enable or progress.backlog.draws:
            return PartialRolloutSource(config, sampler, rows, order, progress.backlog), algorithm
        kind = DynamicSamplingSource if config.algorithm.filter_groups.enable else Source
        return kind(config, sampler, rows, order), algorithm

    def _workload(self) -> Workload:
        if self.config.trainer.val_only:
            return Workload()
        return Workload(self.inputs.training.mean_length, self._order().total_steps)

    def _order(self) -> PromptOrder:
        return PromptOrder(len(self.inputs.training), self.config.data, self.config.trainer)

    def _is_finished(self, checkpoint: Checkpoint) -> bool:
        """With nothing left to do: a run can also be stopped between its last step and its export."""
        record, step = checkpoint.record, checkpoint.record.progress.step
        is_same = (
            checkpoint.folder.parent.samefile(self.folder.path)
            and record.fingerprints == self.fingerprints
            and not self.config.trainer.val_only
        )
        return (
            is_same
            and self._order().ends_at(record.progress)
            and self.folder.model_at(step).exists()
            and self.folder.has_logged(step)
        )


def _progress_of(checkpoint: Checkpoint | None) -> Progress:
    return checkpoint.record.progress if checkpoint else Progress()
