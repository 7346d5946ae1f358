"""A rank's part of a checkpoint, in torch's distributed format, which loads on any number of ranks."""

import logging
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from config.errors import UserError, first_line
from workers.optim.learner import Learner
from workers.optim.optimizer import REMAINDER

log = logging.getLogger("tandem")
SHARDS, DESCRIPTION = "shards", "config"
"""A role's folders. The second holds the actor's config and tokenizer."""
TEACHER = "teacher/"
State = dict[str, Tensor]
Commit = Callable[[dict[Path, int]], None]


def state_of(learner: Learner, parts: list[str]) -> State:
    """The live tensors by name. An optimizer that has not stepped yet has none."""
    state: State = {}
    if "model" in parts and learner.teacher and learner.teacher.follows:
        state |= {
            f"{TEACHER}{name}": tensor.detach() for name, tensor in learner.teacher.model.changing_tensors().items()
        }
    for name, tensor in learner.model.changing_tensors().items():
        if "model" in parts:
            state[f"model/{name}"] = tensor.detach()
        if "optimizer" in parts:
            state |= {f"optimizer/{name}/{kind}": value for kind, value in learner.optimizer.state_of(tensor).items()}
    return state


def restore(learner: Learner, folder: Path, parts: list[str]) -> None:
    try:
        reader = dcp.FileSystemReader(folder / SHARDS)
        stored = reader.read_metadata().state_dict_metadata
        for name, parameter in learner.model.module.network.named_parameters():
            if "optimizer" in parts and f"optimizer/{name}/step" in stored:
                learner.optimizer.allocate_state(parameter)
        has_teacher = any(key.startswith(TEACHER) for key in stored)
        # An earlier part of the run may have had no teacher, or fp32 weights.
        state = {
            key: tensor
            for key, tensor in state_of(learner, parts).items()
            if key in stored or not (key.endswith(REMAINDER) or (key.startswith(TEACHER) and not has_teacher))
        }
        dcp.load(state, storage_reader=reader)
    except (dcp.CheckpointException, OSError) as error:
        raise UserError(
            f"{folder} cannot be loaded: {_cause(error)} Check override_config against the earlier run's, or name an "
            "earlier checkpoint with trainer.resume_mode=resume_path and trainer.resume_from_path."
        ) from None
    if learner.teacher and learner.teacher.follows and not has_teacher:  # The run had none so far.
        learner.teacher.move_towards_student(1.0)
    learner.version += 1


class ShardWriter:
    """Writes one checkpoint at a time, on a thread, while training goes on. Building it is a collective."""

    def __init__(self, timeout_s: float) -> None:
        # A group of its own, since its collectives run between those of training.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))
        self._thread: threading.Thread | None = None
        self._folder = Path()
        self._has_committed = False

    def start(self, folder: Path, states: dict[str, State], describe: Callable[[Path], None], commit: Commit) -> None:
        """The first rank then calls `describe` with the actor's folder, and `commit` with the shards."""
        copies = {
            role: {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
            for role, state in states.items()
            if state
        }
        self._folder, self._has_committed = folder, False
        with suppress(OSError):  # Writing will tell.
            folder.mkdir(parents=True, exist_ok=True)
        self._thread = threading.Thread(target=self._write, args=(copies, describe, commit), daemon=True)
        self._thread.start()

    def finish(self, note_progress: Callable[[], None]) -> bool:
        """On the first rank, returns whether the checkpoint is whole."""
        written = 0
        while self._thread and self._thread.is_alive():
            self._thread.join(1)
            with suppress(OSError):
                if written < (
                    written := sum(file.stat().st_size for file in self._folder.glob(f"*/*/__{dist.get_rank()}_*"))
                ):
                    note_progress()
        dist.barrier(self._group)
        return self._has_committed

    def _write(self, states: dict[str, Any], describe: Callable[[Path], None], commit: Commit) -> None:
        folder, is_first = self._folder, dist.get_rank() == 0
        sizes: dict[Path, int] = {}
        try:
            for role in list(states):
                shards = folder / role / SHARDS
                writer = dcp.FileSystemWriter(shards, per_thread_copy_ahead=0)
                dcp.save(states.pop(role), storage_writer=writer, process_group=self._group)
                if is_first:
                    sizes |= _file_sizes(shards)
            if is_first:
                describe(folder / "actor")
                commit(sizes)
                self._has_committed = True
        except (dcp.CheckpointException, Exception) as error:  # The first is no Exception.
            if is_first:
                # torch reports a full disk as an "unexpected pos" in its archive.
                cause = "No space left on device." if _is_full(folder.parent) else _cause(error)
                shutil.rmtree(folder, ignore_errors=True)
                log.warning(
                    "warning: A checkpoint could not be written in %s: %s The earlier ones are untouched.",
                    folder.parent,
                    cause,
                )


def _file_sizes(shards: Path) -> dict[Path, int]:
    """As the metadata states them."""
    sizes: dict[Path, int] = {}
    for item in dcp.FileSystemReader(shards).read_metadata().storage_data.values():
        file = shards / item.relative_path
        sizes[file] = max(sizes.get(file, 0), item.offset + item.length)
    return sizes


def _is_full(folder: Path) -> bool:
    with suppress(OSError):
        return shutil.disk_usage(folder).free < 2**20
    return False


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return f"{first_line(error).rstrip('.')}."
