"""Find what differs between a launch and the checkpoint that it resumes from."""

import hashlib
import json
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from config.errors import UserError
from config.key_kinds import CODE_KEYS, FOLDER_KEYS, OPERATIONAL
from config.key_patterns import matches
from config.log import log
from config.schema import ROLLOUT, Config
from config.schema.environments import key_in, split_key
from config.secrets import HIDDEN, PLACEHOLDER, is_secret_name, unresolved
from config.show import all_settings, flattened, stored_settings, without_secrets
from trainer.data.harbor_tasks import folder_digest
from trainer.data.mixed_rows import MixedRows, mixed_splits
from trainer.data.prompts import PromptSet
from trainer.data.splits import held_out_rows, split_as_before
from trainer.run.user_files import modules_in, scripts_in
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.resume import START_OVER

TRAINING_DATA = "the training data"
SPLIT_KEYS = ("data.val_fraction", "data.seed")
# These paths may move, if the checkpoint has a digest of the content behind them.
PATHS_WITH_DIGEST = ["data.{train,val}_files", *CODE_KEYS]


def input_digests(config: Config, training: MixedRows, validation: MixedRows) -> dict[str, str]:
    """Return what a checkpoint records of the data, the user's code and the hidden values."""
    digests: dict[str, str] = {}
    for name, own in config.by_environment.items():
        splits = training.by_environment[name], validation.by_environment[name]
        digests |= {key_in(name, key): one for key, one in _own_digests(own, *splits).items()}
    return digests | _hidden_digests(config)


def _own_digests(config: Config, training: PromptSet, validation: PromptSet) -> dict[str, str]:
    digests = {"the validation data": _data_digest(validation)}
    if config.trains:
        digests[TRAINING_DATA] = _data_digest(training)
    for key in (*CODE_KEYS, "trainer.plugins"):
        names = config.value(key) if isinstance(config.value(key), list) else [config.value(key)]
        names = [name.rpartition(":")[0] for name in names] if key == "reward.functions" else names
        if files := [file for name in names if (file := Path(name or "").expanduser()).is_file()]:
            digests[f"the file of {key}"] = _digest(b"".join(map(_code_in, files)))
    for key in filter(config.value, FOLDER_KEYS):
        digests[f"the folder of {key}"] = folder_digest(Path(config.value(key)).expanduser())
    if scripts := scripts_in(config.rollout.agent.command or ""):
        digests[f"the script of {ROLLOUT}.agent.command"] = _digest(
            b"".join(file.read_bytes() for file in scripts)
        )
    if local := config.rollout.agent.verifiers.local_path:
        files = [local] if local.is_file() else modules_in(local)
        digests["the code of the verifiers environment"] = _digest(b"".join(map(_code_in, files)))
    # The key's value is not compared, since its paths may move.
    if functions := config.reward.functions:
        digests["the names in reward.functions"] = ", ".join(
            entry.rpartition(":")[2] for entry in functions
        )
    return digests


def _hidden_digests(config: Config, also: Container[str] = ()) -> dict[str, str]:
    """Return a digest of each value that is not stored.

    It is slow and short, so that it gives no value away.
    """
    digests, values = {}, dict(flattened(all_settings(config)))
    for key, shown in flattened(without_secrets(config)):
        is_hidden = HIDDEN in str(shown)
        if is_hidden or key in also or PLACEHOLDER.search(str(shown)):
            # A credential in the environment may be renewed without changing the run.
            text = unresolved(
                str(values[key]),
                [name for name in config.variables if is_hidden or is_secret_name(name)],
            )
            digests[key] = hashlib.scrypt(
                text.encode(errors="replace"), salt=key.encode(), n=2**14, r=8, p=1, dklen=2
            ).hex()
    return digests


def _digest(content: bytes) -> str:
    return f"digest {hashlib.blake2b(content, digest_size=6).hexdigest()}"


def _code_in(file: Path) -> bytes:
    """Return a file's content, or the digest of the functions that `tandem` has put in it."""
    content = file.read_bytes()
    return (
        content.partition(b"\n")[0] if content.startswith(b"# tandem source digest:") else content
    )


def _data_digest(rows: PromptSet) -> str:
    return f"{len(rows):,} rows, {_digest(rows.identities().tobytes())}"


def with_earlier_split(
    checkpoint: Checkpoint, config: Config, training: MixedRows, validation: MixedRows
) -> tuple[MixedRows, MixedRows]:
    """Return the splits with each row on its earlier side, even if the files have changed."""
    record = checkpoint.record
    held_out = record.held_out_by_environment | (
        {} if config.environments else {"": record.held_out}
    )
    earlier = stored_settings(record.config)
    splits = {}
    for name, own in config.by_environment.items():
        splits[name] = training.by_environment[name], validation.by_environment[name]
        if name in held_out:
            settings = {key: earlier.get(key_in(name, key), earlier[key]) for key in SPLIT_KEYS}
            splits[name] = _split_as(held_out[name], settings, own, *splits[name])
    return mixed_splits(splits)


def held_out_fields(config: Config, validation: MixedRows) -> dict[str, Any]:
    """Return the fields of a checkpoint's record that `with_earlier_split` reads."""
    held_out = {
        name: held_out_rows(validation.by_environment[name])
        for name, own in config.by_environment.items()
        if own.data.val_fraction
    }
    return {"held_out": held_out.pop("", ""), "held_out_by_environment": held_out}


def _split_as(
    held_out: str,
    earlier: dict[str, Any],
    config: Config,
    training: PromptSet,
    validation: PromptSet,
) -> tuple[PromptSet, PromptSet]:
    if not config.data.val_fraction or held_out == held_out_rows(validation):
        return training, validation
    if any(earlier[key] != config.value(key) for key in SPLIT_KEYS):
        log.warning(
            "warning: With another %s, the validation rows include former training rows.",
            " or ".join(SPLIT_KEYS),
        )
        return training, validation
    return split_as_before(training, held_out) if held_out else (training, validation)


def earlier_names(checkpoint: Checkpoint, config: Config, inputs: dict[str, str]) -> dict[str, str]:
    """Return the former name of each environment that is new but has a removed one's data.

    That is how a run of one environment, which has no name, becomes one of several.
    """
    record = checkpoint.record
    known = record.progress.environments or [""]
    removed = {
        record.inputs.get(key_in(name, TRAINING_DATA), ""): name
        for name in known
        if name not in config.by_environment
    }
    return {
        name: removed.pop(digest)
        for name in config.by_environment
        if name not in known and (digest := inputs.get(key_in(name, TRAINING_DATA))) in removed
    }


def changes_in(environment: str, changes: Iterable[str]) -> set[str]:
    """Return the names of the changes that concern an environment, as a run of one has them."""
    return {key for name, key in map(split_key, changes) if name in ("", environment)}


def changes_since(checkpoint: Checkpoint, config: Config, inputs: dict[str, str]) -> dict[str, str]:
    """Return "before -> now" for each setting and input that differs."""
    record = checkpoint.record
    before = stored_settings(record.config, config.variables)
    now = stored_settings(json.loads(json.dumps(without_secrets(config))), config.variables)
    changes = {
        key: f"{before.get(key)!r} -> {now.get(key)!r}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
    }
    digests = inputs | _hidden_digests(config, also=record.inputs)
    for name in sorted(digests.keys() & record.inputs.keys()):
        if digests[name] == record.inputs[name]:
            changes.pop(name, None)  # The same value is only written in another way.
        else:
            changes.setdefault(
                name, "its value" if name in now else f"{record.inputs[name]} -> {digests[name]}"
            )
    return changes


def announce_resume(checkpoint: Checkpoint, config: Config, changes: dict[str, str]) -> None:
    """Log where the run resumes, what has changed, and any optimizer that was not saved."""
    log.info("Resuming after step %d, from %s", checkpoint.record.progress.step, checkpoint.folder)
    _log(changes)
    for name, own in config.by_environment.items():
        if change := changes.get(key_in(name, TRAINING_DATA)):
            warning = (
                f"The training data has changed since the checkpoint ({change}). The run keeps its "
                "place in the epoch, but the order of rows is new, so this epoch may repeat some "
                "rows and skip others."
            )
            log.warning("warning: %s", own.membership.about(warning))
    for role, parts in checkpoint.record.contents.items():
        if "optimizer" not in parts and not config.trainer.val_only:
            log.warning("warning: The %s's optimizer was not saved, and starts fresh.", role)


def require_same_run(checkpoint: Checkpoint, changes: dict[str, str]) -> None:
    """Raise if a finished run is launched with changes that ask for another run.

    Log the other changes.
    """
    harmless = [*OPERATIONAL, *(PATHS_WITH_DIGEST if checkpoint.record.inputs else ())]
    if all(matches(split_key(name)[1], harmless) for name in changes):
        return _log(changes)
    raise UserError(
        f"{checkpoint.folder.parent} holds a run that finished at step "
        f"{checkpoint.record.progress.step}, so nothing was trained. This launch differs from it. "
        f"{START_OVER} To train it further, raise trainer.total_training_steps or "
        "trainer.total_epochs.",
        *(f"changed: {name}: {change}" for name, change in changes.items()),
    )


def _log(changes: dict[str, str]) -> None:
    for name, change in changes.items():
        log.info("  changed: %s: %s", name, change)
