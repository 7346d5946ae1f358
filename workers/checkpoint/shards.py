"""A rank's part of a checkpoint, in torch's format, which loads on any number of ranks."""

import shutil
import threading
from collections.abc import Callable, Container
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from config.errors import UserError, first_line
from config.log import log
from config.schema import ACTOR_ROLE
from rollout.models.meta_model import text_only_name
from rollout.models.vision import tower_prefixes
from workers.checkpoint.reader import ShardReader
from workers.models.sharded_model import ShardedModel
from workers.optim.learner import Learner
from workers.optim.optimizer import KAHAN_COMPENSATION
from workers.runtime.rounding import dither

# These are the folders of a role. The second holds the actor's config and tokenizer.
SHARDS, DESCRIPTION = "shards", "config"
MODEL, TEACHER = "model/", "teacher/"
DITHERED = {torch.bfloat16: "dithered/", torch.float16: "dithered_fp16/"}
"""With "model/" or "teacher/" after it, a key marks weights that its dtype rounds without bias."""
LOSS_SCALE = "loss_scale/"
RESUME_CURE = (
    "Check override_config against the earlier run's, or name an earlier checkpoint with "
    "trainer.resume_mode=resume_path and trainer.resume_from_path."
)
State = dict[str, Tensor]
Commit = Callable[[dict[Path, int]], None]


def state_of(learner: Learner, parts: list[str]) -> State:
    """Return the live tensors by name. An optimizer that has not stepped yet has none."""
    state: State = {}
    if "model" in parts:
        for prefix, model in _changing_models(learner).items():
            for name, tensor in model.changing_tensors().items():
                state[prefix + name] = tensor.detach()
            if model.rounded_masters():
                state[DITHERED[model.device.dtype] + prefix] = torch.tensor(True)
    if "optimizer" in parts:
        for name, tensor in learner.model.changing_tensors().items():
            for kind, value in learner.optimizer.state_of(tensor).items():
                state[f"optimizer/{name}/{kind}"] = value
    if learner.loss_scale and "optimizer" in parts:
        state |= {LOSS_SCALE + name: value for name, value in learner.loss_scale.state().items()}
    return state


def _changing_models(learner: Learner) -> dict[str, ShardedModel]:
    """Return the models whose weights a checkpoint holds, by the prefix of their keys."""
    if learner.teacher and learner.teacher.follows:
        return {MODEL: learner.model, TEACHER: learner.teacher.model}
    return {MODEL: learner.model}


def stored_key(key: str, stored: Container[str]) -> str:
    """Return the key under which a checkpoint holds a tensor.

    Format 1 has only the language model of Qwen3.5.
    """
    return text_only_name(key) if key not in stored and text_only_name(key) in stored else key


def restore(learner: Learner, folder: Path, parts: list[str], cure: str = RESUME_CURE) -> None:
    """Load the parts, "model" or "optimizer", from a role's folder into the learner."""
    try:
        reader = ShardReader(folder / SHARDS)
        stored = reader.read_metadata().state_dict_metadata
        for name, parameter in learner.model.module.network.named_parameters():
            has_state = stored_key(f"optimizer/{name}/step", stored) in stored
            if "optimizer" in parts and has_state and parameter.requires_grad:
                learner.optimizer.allocate_state(parameter)
        has_teacher = any(key.startswith(TEACHER) for key in stored)
        in_towers = tower_prefixes(learner.model.module.network)

        def is_optional(key: str) -> bool:
            """The run may have had no teacher before, another precision, or no towers."""
            is_of_precision = key.startswith((*DITHERED.values(), LOSS_SCALE))
            is_new = is_of_precision or (key.startswith(TEACHER) and not has_teacher)
            is_in_tower = key.partition("/")[2].startswith(in_towers)
            return is_new or is_in_tower or key.endswith(KAHAN_COMPENSATION)

        state = {
            stored_key(key, stored): tensor for key, tensor in state_of(learner, parts).items()
        }
        dcp.load(
            {key: state[key] for key in state if key in stored or not is_optional(key)},
            storage_reader=reader,
        )
    except (dcp.CheckpointException, OSError) as error:
        raise UserError(f"{folder} cannot be loaded: {cause_of(error)} {cure}") from None
    loaded_models = _changing_models(learner) if "model" in parts else {}
    for prefix, model in loaded_models.items():
        dtype = model.device.dtype
        # The run computed in another precision, or its format is below 4.
        if dtype in DITHERED and DITHERED[dtype] + prefix not in stored:
            for name, weight in model.rounded_masters().items():
                dither(weight, name, dtype)
    # The run had no teacher so far.
    if learner.teacher and learner.teacher.follows and not has_teacher:
        learner.teacher.move_towards_student(1.0)
    learner.version += 1


class ShardFiles(dcp.FileSystemWriter):
    """A storage writer for `dcp.async_save` that copies just each shard to host memory."""

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        # torch's stagers copy a tensor's entire storage, and an offloaded shard is a view into a
        # large pinned block.
        return {name: tensor.to("cpu", copy=True) for name, tensor in state_dict.items()}


class ShardWriter:
    """A writer of one checkpoint at a time, in the background. Building it is a collective."""

    def __init__(self, roles: list[str], timeout_s: float) -> None:
        # Each role is saved on a thread of its own, whose collectives must not mix with any others.
        self._groups: dict[str, Any] = {
            role: dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))
            for role in roles
        }
        self._thread: threading.Thread | None = None
        self._folder = Path()
        self._has_committed = False

    def start(
        self,
        folder: Path,
        states: dict[str, State],
        describe: Callable[[Path], None],
        commit: Commit,
    ) -> None:
        """Return once the states are in host memory.

        When all shards are written, the first rank calls `describe` with the actor's folder, and
        `commit` with the shards' sizes. That needs no further call, so a checkpoint is completed
        even if the driver has failed.
        """
        self._folder, self._has_committed = folder, False
        with suppress(OSError):  # Writing will report it.
            folder.mkdir(parents=True, exist_ok=True)
        saves = {role: self._save(role, state) for role, state in states.items() if state}
        self._thread = threading.Thread(
            target=self._commit, args=(saves, describe, commit), daemon=True
        )
        self._thread.start()

    def finish(self, note_progress: Callable[[], None]) -> bool:
        """Wait for the checkpoint. On the first rank, return whether it is complete."""
        written = 0
        while self._thread and self._thread.is_alive():
            self._thread.join(1)
            with suppress(OSError):
                size = sum(
                    file.stat().st_size for file in self._folder.glob(f"*/*/__{dist.get_rank()}_*")
                )
                if size > written:
                    note_progress()
                written = size
        dist.barrier(self._groups[ACTOR_ROLE])
        return self._has_committed

    def _save(self, role: str, state: Any) -> Any:
        writer = ShardFiles(self._folder / role / SHARDS, per_thread_copy_ahead=0)
        return dcp.async_save(state, storage_writer=writer, process_group=self._groups[role])

    def _commit(
        self, saves: dict[str, Future[Any]], describe: Callable[[Path], None], commit: Commit
    ) -> None:
        folder = self._folder
        wait(saves.values())
        if dist.get_rank() != 0:  # A failure on any rank reaches the first.
            return
        try:
            sizes: dict[Path, int] = {}
            for role, save in saves.items():
                save.result()
                sizes |= _file_sizes(folder / role / SHARDS)
            describe(folder / ACTOR_ROLE)
            commit(sizes)
            self._has_committed = True
        except (dcp.CheckpointException, Exception) as error:
            # CheckpointException is only a BaseException.
            # torch reports a full disk as an "unexpected pos" in its archive.
            cause = cause_of(error)
            with suppress(OSError):
                if shutil.disk_usage(folder.parent).free < 2**20:
                    cause = "No space left on device."
            shutil.rmtree(folder, ignore_errors=True)
            log.warning(
                "warning: A checkpoint could not be written in %s: %s The earlier ones are "
                "untouched.",
                folder.parent,
                cause,
            )


def _file_sizes(shards: Path) -> dict[Path, int]:
    """Return the size that each shard file must have.

    In torch 2.11, only the index on disk says that.
    """
    sizes: dict[Path, int] = {}
    for item in ShardReader(shards).read_metadata().storage_data.values():
        file = shards / item.relative_path
        sizes[file] = max(sizes.get(file, 0), item.offset + item.length)
    return sizes


def cause_of(error: BaseException) -> str:
    """Return a sentence on an error, which torch may have gathered from the ranks."""
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return f"{first_line(error).rstrip('.')}."
