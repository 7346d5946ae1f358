"""Train on saved episodes: no engine, data file or reward function takes part, and only metrics are written."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from config.errors import UserError, raise_problems
from config.schema import REWARD_MODEL, ROLLOUT, Config
from config.system.paths import by_step
from rollout.batch import Batch
from rollout.tokenizer import Tokenizer
from trainer.algorithms.advantages import ESTIMATORS
from trainer.algorithms.policy_gradient import Algorithm
from trainer.checks.models import model_problems
from trainer.checks.output import folder_finding
from trainer.cluster.start import start_workers
from trainer.console.findings import report_findings
from trainer.data.files import find_files
from trainer.memory.workload import Workload
from trainer.models import all_models, trained_models
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import episode_metrics, speed_metrics
from trainer.run.loop import seed_plugins
from trainer.storage.checkpoint import Checkpoint, DamagedError
from trainer.storage.episode_files import KEY, SavedStep
from trainer.storage.resume import fingerprint, named_checkpoint, resume_problems
from trainer.storage.run_folder import RunFolder
from workers.colocated import ColocatedWorker

log = logging.getLogger("tandem")


def replay(config: Config, worker_class: type[ColocatedWorker]) -> None:
    """Steps are counted on from that of the first file."""
    config = config.with_values({f"{REWARD_MODEL}.enable": False, f"{ROLLOUT}.name": "hf"})
    files = _read_in_order(config.trainer.replay_episodes)
    models, (first_file, first) = trained_models(config), files[0]
    tokenizer = Tokenizer(models["actor"].folder(weights=False), config.model)
    report_findings([folder_finding(config, {})])
    raise_problems(
        model_problems(config, {role: one.folder(weights=False) for role, one in all_models(config).items()}, tokenizer)
    )
    raise_problems(problem for file, saved in files for problem in _problems(file, saved, config, tokenizer))
    if checkpoint := _checkpoint_before(first.step, first_file.resolve().parent.parent, config, list(models)):
        raise_problems(
            resume_problems(checkpoint, config, {role: fingerprint(one.folder()) for role, one in models.items()})
        )
    _announce(checkpoint, first.step)
    # The steps are the saved run's, so that the replay compiles if the run did, and gives the same numbers.
    workload = Workload(float(first.episodes.prompt_lengths.mean()), first.total_steps)
    with RunFolder(config) as folder:
        folder.rewind(None, run_id := uuid.uuid4().hex[:12])
        with (
            LoggerGroup(config, folder, run_id) as loggers,
            start_workers(config, "critic" in models, folder.logs, worker_class, workload) as workers,
        ):
            if checkpoint:
                workers.load_checkpoint(checkpoint)
            algorithm = Algorithm(config, workers, first.total_steps, first.kl_coefficient)
            for step, (_, saved) in enumerate(files, first.step):
                seed_plugins(config.trainer.seed, step)
                episodes, meter = _as_this_loss_reads(saved.episodes, config), Meter()
                with workers.tracing(step, folder.traces), meter.time("step"):
                    if len(trainable := episodes.where(episodes.trainable)):
                        algorithm.learn(trainable, step, meter)
                meter |= episode_metrics(episodes, config) | speed_metrics(episodes, meter, workers.count)
                loggers.log(step, meter | workers.status())
        log.info("The replay's metrics are in %s", folder.metrics)


def _read_in_order(patterns: list[str]) -> list[tuple[Path, SavedStep]]:
    """The files of one glob go by step, since step_10 sorts before step_2."""
    found = ([(file, SavedStep.read(file)) for file in find_files([pattern], KEY)] for pattern in patterns)
    if not (files := [pair for pairs in found for pair in sorted(pairs, key=lambda pair: pair[1].step)]):
        raise UserError(f"{KEY} names only folders. Name files such as episodes/step_1.npz.")
    return files


def _has_reprompts(config: Config) -> bool:
    return bool(config.distillation and not config.distillation.teacher_path)


def _as_this_loss_reads(episodes: Batch, config: Config) -> Batch:
    return episodes if _has_reprompts(config) else episodes.with_columns(teacher_prompts=None)


def _problems(file: Path, saved: SavedStep, config: Config, tokenizer: Tokenizer) -> Iterator[str]:
    estimator, again = config.algorithm.adv_estimator, "Save the episodes from a run with that setting."
    if saved.vocabulary != tokenizer.vocabulary_digest:
        yield f"{KEY}: {file} holds the tokens of another vocabulary than {config.model.path}. Name its run's model."
    if ESTIMATORS[estimator].needs_greedy_baseline and saved.episodes.baselines is None:
        yield f"{KEY}: {file} has no greedy baselines, which algorithm.adv_estimator={estimator} reads. {again}"
    if _has_reprompts(config) and saved.episodes.teacher_prompts is None:
        yield f"{KEY}: {file} has no teacher's prompts, which loss_mode=sdpo reads. {again}"


def _checkpoint_before(step: int, run_folder: Path, config: Config, roles: list[str]) -> Checkpoint | None:
    """The nearest in the run that saved the episodes, unless the launch line says where to start."""
    if config.trainer.resume_mode == "disable":
        return None
    for saved_step, folder in by_step(run_folder).items() if config.trainer.resume_mode == "auto" else ():
        with suppress(DamagedError):
            if saved_step < step and (checkpoint := Checkpoint.open(folder, roles)).holds_weights_of("actor"):
                return checkpoint
    return named_checkpoint(config, roles)


def _announce(checkpoint: Checkpoint | None, step: int) -> None:
    start = checkpoint.record.progress.step if checkpoint else 0
    log.info("Replaying step %d on %s.", step, checkpoint.folder if checkpoint else "the starting model")
    if start != step - 1:
        log.warning(
            "warning: The episodes were sampled by the weights of step %d, and these are of step %d. To repeat a step "
            "exactly, the run needs a checkpoint of the step before it.",
            step - 1,
            start,
        )
