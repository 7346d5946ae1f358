"""Run a rehearsal, and say what it proved."""

import json
import math
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import transformers

from config.errors import RunError, UserError, first_line, raise_problems
from config.schema import ACTOR_ROLE, FSDP_SECTIONS, ROLLOUT, ULYSSES, Config
from rollout.models.tiny_model import write_tiny_model
from tandem_internal.machine import environment_with
from tandem_internal.paths import by_step, nearest_existing
from trainer.algorithms.registry import roles_of
from trainer.checks.models import measure, model_problems
from trainer.rehearsal.hardware import RehearsalHardware, available_hardware
from trainer.rehearsal.journal import read_journal, with_journal
from trainer.rehearsal.outcome import Outcome, table
from trainer.rehearsal.settings import (
    OFFLINE_LOGGERS,
    STEPS,
    redirected,
    smaller,
    smaller_environments,
    stand_in,
)
from trainer.run.launch import launch
from trainer.storage.job_paths import with_persistent_paths
from workers.colocated import ColocatedWorker
from workers.roles import distinct_roles

PARALLEL_KEYS = [
    f"{ROLLOUT}.tensor_model_parallel_size",
    *(f"{fsdp}.{ULYSSES}" for fsdp in FSDP_SECTIONS),
]


def rehearsal(
    config: Config, worker_class: type[ColocatedWorker] = ColocatedWorker
) -> Iterator[str]:
    """Yield the lines to print, the last of which are a table.

    After them, raise if anything has failed.
    """
    transformers.logging.disable_progress_bar()
    config = with_persistent_paths(config)
    # A rehearsal samples its own episodes.
    roles = roles_of(config.with_values({"trainer.replay_episodes": []}))
    models = distinct_roles(roles)
    raise_problems(model_problems(config, roles, roles[ACTOR_ROLE].tokenizer()))
    for name, role in models.items():
        measure(name, role)
    with available_hardware(config) as hardware:
        changes = smaller(config, roles, hardware)
        yield "Shrunk: " + ", ".join(
            f"{key} {config.value(key)} -> {value}"
            for key, value in changes.items()
            if config.value(key) != value
        )
        # Other nodes can be expected to see only the storage that the run folder is on.
        parent = nearest_existing(config.trainer.run_folder.parent) if hardware.is_cluster else None
        folder = Path(tempfile.mkdtemp(prefix="rehearsal-", dir=parent))
        ranks = math.lcm(*(changes[key] for key in PARALLEL_KEYS))
        try:
            for name, role in models.items():
                size = write_tiny_model(
                    role.folder(weights=False), role.model, folder / name, role.auto_class, ranks
                )
                changes |= stand_in(role, folder / name)
                yield (
                    f"The {name} is a random model of {size / 1e6:.1f}M parameters in the form of "
                    f"{role.model.path}."
                )
            small = config.with_values(changes | redirected(config, roles, folder))
            small = small.with_values(smaller_environments(config, roles, hardware, folder))
            error = _train_and_resume(small, folder, worker_class)
        except BaseException:
            shutil.rmtree(folder)
            raise
    files = folder.glob("run/**/metrics.jsonl")
    metrics = [json.loads(line)["data"] for file in files for line in file.read_text().splitlines()]
    outcome = Outcome(small, read_journal(folder), metrics, first_line(error) if error else None)
    rows = list(outcome.rows())
    if failed := [row for row in rows if row.result == "fail"]:
        for large in (*(folder / name for name in models), *by_step(folder / "run").values()):
            shutil.rmtree(large)
    else:
        shutil.rmtree(folder)
        yield _went_through(outcome)
    yield f"Not checked: {'; '.join(_unchecked(config, small, hardware))}.\n"
    yield from table(rows)
    if isinstance(error, UserError):
        raise UserError(*error.problems, f"The rehearsal's logs are kept in {folder}")
    if failed:
        cause = _report_of(error) if error else failed[0].detail
        raise RunError(
            f"The rehearsal failed at {failed[0].stage}: {cause}\nIts logs are kept in {folder}"
        )


def _train_and_resume(
    config: Config, folder: Path, worker_class: type[ColocatedWorker]
) -> Exception | None:
    """Return the error that ended the rehearsal, if any did."""
    offline = {
        "WANDB_MODE": "offline",
        "TENSORBOARD_DIR": str(folder),
        "VERL_FILE_LOGGER_PATH": f"{folder}/file.jsonl",
    }
    worker_class = with_journal(worker_class, folder)
    try:
        with environment_with(offline):
            launch(config, worker_class)
            if not config.trainer.val_only:
                launch(
                    config.with_values({"trainer.total_training_steps": STEPS + 1}), worker_class
                )
    except Exception as error:  # Whatever it is, the table comes first.
        return error
    return None


def _report_of(error: Exception) -> str:
    """Return the error with its traceback, which a worker's error on Ray holds already."""
    if isinstance(error, RunError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()


def _went_through(outcome: Outcome) -> str:
    has_validated = any(
        name.startswith(("val-", "val/")) for data in outcome.metrics for name in data
    )
    done = ["validation"] if has_validated else []
    if not outcome.config.trainer.val_only:
        has_updated = outcome.series("perf/tflop/actor")
        done = [
            "training" if has_updated else "steps without an update of the actor",
            *done,
            "save",
            "resume",
        ]
    failures = sum(outcome.series("reward/failures") + outcome.series("val-aux/reward/failures"))
    return f"The rehearsal went through {', '.join(done)}. {failures:g} episode(s) failed."


def _unchecked(config: Config, small: Config, hardware: RehearsalHardware) -> Iterator[str]:
    yield "the real weights, memory and speed"
    trainer = config.trainer
    if hardware.device != trainer.device:
        yield "GPUs, since none was free here (rehearse on the cluster)"
    elif hardware.device == "cuda" and hardware.workers_per_node < (trainer.n_gpus_per_node or 0):
        yield f"more than {hardware.workers_per_node} GPU(s) of a node"
    if hardware.nodes < trainer.nnodes:
        yield f"more than {hardware.nodes} node(s)"
    if config.has_separate_engines and hardware.generating < config.rollout.devices:
        yield f"more than {hardware.generating} device(s) that only generate"
    if config.needs_engine and hardware.engine != config.rollout.name:
        yield "vLLM, since no build of it for CPUs is installed"
    for key in PARALLEL_KEYS:
        if key in config.given and small.value(key) != config.value(key):
            yield f"{key}={config.value(key)}"
    if not config.supervised:
        yield "rewards of right answers, which a random model does not give"
    yield "the lengths of all prompts (use --only data)"
    if config.algorithm.filter_key:
        yield "dynamic sampling"
    if others := [name for name in trainer.logger if name not in (*OFFLINE_LOGGERS, "console")]:
        yield f"the logger(s) {', '.join(others)}, which may not work offline"
