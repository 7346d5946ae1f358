"""Choose the checkpoint that a run resumes from, and check that it fits the run's settings."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from config.commands import command_of
from config.errors import UserError
from config.log import log
from config.schema import ACTOR_ROLE, Config
from config.secrets import resolved
from config.show import stored_settings
from rollout.models.files import weight_files
from tandem_internal.paths import MODEL_FOLDER, by_step
from trainer.storage.checkpoint import LATEST, Checkpoint, DamagedCheckpointError
from workers.roles import Roles

START_OVER = (
    "Set trainer.resume_mode=disable to start over, which sets the old run aside, or use another "
    "run folder."
)
SAMPLES = 16
SAMPLE_BYTES = 2**12
ADAPTER_DETAILS = ("lora_alpha", "target_modules", "target_parameters", "exclude_modules")
IsFinished = Callable[[Checkpoint], bool]


def fingerprint(folder: Path) -> str:
    """Return a hash that identifies a model's weights at any path.

    It reads only samples of each file.
    """
    digest = hashlib.blake2b(digest_size=16)
    for file in weight_files(folder):
        size = file.stat().st_size
        with file.open("rb") as weights:
            for sample in range(SAMPLES):
                weights.seek(size * sample // SAMPLES)
                digest.update(weights.read(SAMPLE_BYTES))
    return digest.hexdigest()


def starting_checkpoint(
    config: Config, folder: Path, roles: list[str], is_finished: IsFinished = lambda _: False
) -> Checkpoint | None:
    """Return the checkpoint that `trainer.resume_mode` selects, or None for a fresh start."""
    if config.trainer.resume_mode == "disable":
        return None
    if config.trainer.resume_mode == "auto":
        if by_step(folder / ACTOR_ROLE):
            raise UserError(
                f"{folder}/actor holds models of an early verl or TinyZero, which saved no "
                "optimizer. Start from one of them with actor_rollout_ref.model.path, in a new "
                "trainer.default_local_dir."
            )
        if newest := newest_checkpoint(folder, roles, is_finished):
            return newest
    return named_checkpoint(config, roles)


def named_checkpoint(config: Config, roles: list[str]) -> Checkpoint | None:
    """Return the checkpoint at `trainer.resume_from_path`, if that is set."""
    if not config.trainer.resume_from_path:
        return None
    try:
        return Checkpoint.open(Path(config.trainer.resume_from_path).expanduser().resolve(), roles)
    except DamagedCheckpointError as error:
        raise UserError(
            f"trainer.resume_from_path: {error}. Name a complete global_step_<N> folder."
        ) from None


def newest_checkpoint(
    folder: Path, roles: list[str], is_finished: IsFinished = lambda _: False
) -> Checkpoint | None:
    """Return the checkpoint that the tracker file names, or else the newest complete one before it.

    A full disk can leave a checkpoint with only an exported model. That counts only if it ends the
    run, or if there is nothing better.
    """
    folders = by_step(folder)
    model_only = []
    latest = float("inf")
    with suppress(OSError, ValueError):
        latest = int((folder / LATEST).read_text(encoding="utf-8-sig"))
    # Checkpoints after the tracked step are tried last.
    for step in sorted(folders, key=lambda step: step > latest):
        try:
            checkpoint = Checkpoint.open(folders[step], roles)
        except DamagedCheckpointError as error:
            log.warning("warning: The checkpoint of step %d is skipped, since %s.", step, error)
            continue
        if checkpoint.holds_weights_of(ACTOR_ROLE) or is_finished(checkpoint):
            return checkpoint
        model_only.append(checkpoint)
    if folders and not model_only:
        raise UserError(f"No checkpoint in {folder} is complete. Restore one. {START_OVER}")
    return next(iter(model_only), None)


def resume_problems(
    checkpoint: Checkpoint, config: Config, roles: Roles, fingerprints: dict[str, str]
) -> Iterator[str]:
    """Yield each reason why this config and these starting models do not fit the checkpoint."""
    earlier = stored_settings(checkpoint.record.config)
    for role, current_fingerprint in fingerprints.items():
        section = roles[role].keys.model
        key = f"{section}.path"
        if not checkpoint.holds_weights_of(role):
            yield (
                f"{checkpoint.folder} holds no state of the {role} to resume from (see "
                f"trainer.save_freq, save_contents and algorithm.adv_estimator). {START_OVER}"
            )
        elif current_fingerprint != checkpoint.record.fingerprints[role]:
            yield (
                f"{checkpoint.folder} was trained from {earlier[key]}, and "
                f"{key}={config.value(key)} has other weights. Name that model. {START_OVER}"
            )
        else:
            yield from _adapter_problems(checkpoint, config, section)
    was_supervised = checkpoint.record.config.get("supervised", False)
    command = command_of(was_supervised, earlier["algorithm.name"])
    if command != command_of(config.supervised, config.algorithm.name):
        yield (
            f"{checkpoint.folder} is of {command.run_name}. To train its model further, name "
            f"{checkpoint.folder / MODEL_FOLDER} as the model's path, in a new "
            "trainer.default_local_dir."
        )


def _adapter_problems(checkpoint: Checkpoint, config: Config, section: str) -> Iterator[str]:
    """Yield the LoRA settings that changed.

    With another alpha or another quantization, the matrices would load, but give another model.
    """
    earlier = stored_settings(checkpoint.record.config)
    path, rank = f"{section}.lora_adapter_path", f"{section}.lora_rank"
    if earlier[path] or config.value(path):
        changed = [] if earlier[path] and config.value(path) else [path]
    else:
        details = [f"{section}.{name}" for name in ADAPTER_DETAILS if earlier[rank]]
        changed = [key for key in (rank, *details) if resolved(earlier[key]) != config.value(key)]
    if earlier[four_bit := f"{section}.load_in_4bit"] != config.value(four_bit):
        changed.append(four_bit)
    for key in changed:
        yield (
            f"{checkpoint.folder} was trained with {key}={earlier[key]}. Set that value. "
            f"{START_OVER}"
        )
