"""Train on saved episodes, without engine, data or rewards. Only metrics are written."""

import math
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from config.errors import UserError, raise_problems
from config.log import log
from config.schema import ACTOR_ROLE, Config
from rollout.tokenizer import Tokenizer
from tandem_internal.paths import by_step
from trainer.algorithms.base import Schedule
from trainer.algorithms.registry import algorithm_class, roles_of
from trainer.checks.models import model_problems
from trainer.checks.output import folder_finding
from trainer.cluster.profiler import tracing
from trainer.cluster.start import start_workers
from trainer.console.findings import report_findings
from trainer.data.locations import find_files
from trainer.memory.workload import Workload
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import episode_metrics, speed_metrics
from trainer.run.loop import learn
from trainer.storage.checkpoint import Checkpoint, DamagedCheckpointError
from trainer.storage.episode_files import KEY, SavedStep
from trainer.storage.resume import fingerprint, named_checkpoint, resume_problems
from trainer.storage.run_folder import RunFolder
from workers.colocated import ColocatedWorker
from workers.roles import trained_roles


def replay(config: Config, worker_class: type[ColocatedWorker]) -> None:
    """Take a step for each file of `trainer.replay_episodes`, counting on from the first one's."""
    files, roles = _read_in_order(config.trainer.replay_episodes), roles_of(config)
    first_file, first = files[0]
    trained = trained_roles(roles)
    tokenizer = roles[ACTOR_ROLE].tokenizer()
    report_findings([folder_finding(config, roles, {})])
    raise_problems(model_problems(config, roles, tokenizer))
    raise_problems(
        problem for file, saved in files for problem in _problems(file, saved, config, tokenizer)
    )
    report_findings(algorithm_class(config).findings(config, tokenizer, None, math.inf))
    checkpoint = _checkpoint_before(
        first.step, first_file.resolve().parent.parent, config, list(trained)
    )
    if checkpoint:
        fingerprints = {name: fingerprint(role.folder()) for name, role in trained.items()}
        raise_problems(resume_problems(checkpoint, config, roles, fingerprints))
    _announce(checkpoint, first.step)
    workload = Workload(float(first.episodes.prompt_lengths.mean()))
    with RunFolder(config) as folder:
        run_id = uuid.uuid4().hex[:12]
        folder.rewind(None, run_id)
        with (
            LoggerGroup(config, folder, run_id) as loggers,
            start_workers(config, roles_of, folder.logs, None, workload, worker_class) as workers,
        ):
            assert workers.models
            if checkpoint:
                workers.models.load_checkpoint(checkpoint)
            algorithm = algorithm_class(config)(config, workers.models)
            algorithm.load_state_dict(first.algorithm_state)
            for step, (_, saved) in enumerate(files, first.step):
                meter = Meter()
                schedule = Schedule(step, saved.total_steps)
                with tracing(config, workers.group, folder.traces, step), meter.time("step"):
                    learn(algorithm, saved.episodes, schedule, config.trainer.seed, meter)
                meter |= episode_metrics(saved.episodes, config.data.max_prompt_length)
                meter |= speed_metrics(saved.episodes, meter, workers.group.world_size)
                loggers.log(step, meter | workers.models.status())
        log.info("The replay's metrics are in %s", folder.metrics)


def _read_in_order(patterns: list[str]) -> list[tuple[Path, SavedStep]]:
    """Sort the files of each pattern by step, since step_10 comes before step_2 by name."""
    files = []
    for pattern in patterns:
        matches = [(file, SavedStep.read(file)) for file in find_files(pattern, KEY)]
        files += sorted(matches, key=lambda match: match[1].step)
    if not files:
        raise UserError(f"{KEY} names only folders. Name files such as episodes/step_1.npz.")
    return files


def _problems(file: Path, saved: SavedStep, config: Config, tokenizer: Tokenizer) -> Iterator[str]:
    if saved.vocabulary != tokenizer.vocabulary_digest:
        yield (
            f"{KEY}: {file} holds the tokens of another vocabulary than {config.model.path}. Name "
            "its run's model."
        )
    for missing in algorithm_class(config).missing_columns(config, saved.episodes):
        yield f"{KEY}: {file} has {missing}. Save the episodes from a run with that setting."


def _checkpoint_before(
    step: int, run_folder: Path, config: Config, roles: list[str]
) -> Checkpoint | None:
    """Find the nearest checkpoint of the episodes' run, unless the config says where to start."""
    if config.trainer.resume_mode == "disable":
        return None
    candidates = by_step(run_folder) if config.trainer.resume_mode == "auto" else {}
    for saved_step, folder in candidates.items():
        with suppress(DamagedCheckpointError):
            checkpoint = Checkpoint.open(folder, roles) if saved_step < step else None
            if checkpoint and checkpoint.holds_weights_of(ACTOR_ROLE):
                return checkpoint
    return named_checkpoint(config, roles)


def _announce(checkpoint: Checkpoint | None, step: int) -> None:
    start = checkpoint.record.progress.step if checkpoint else 0
    log.info(
        "Replaying step %d on %s.", step, checkpoint.folder if checkpoint else "the starting model"
    )
    if start != step - 1:
        log.warning(
            "warning: The episodes were sampled by the weights of step %d, and these are of step "
            "%d. To repeat a step exactly, the run needs a checkpoint of the step before it.",
            step - 1,
            start,
        )
