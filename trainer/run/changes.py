"""Find what differs between a launch and the checkpoint that it resumes from."""

import json
from collections.abc import Iterable

from config.errors import UserError
from config.key_kinds import CODE_KEYS, OPERATIONAL
from config.key_patterns import matches
from config.log import log, warn_once
from config.schema import Config
from config.schema.environments import key_in, split_key
from config.show import stored_settings, without_secrets
from trainer.run.digests import OF_FUNCTIONS, TRAINING_DATA, hidden_digests
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.resume import START_OVER

# These paths may move, if the checkpoint has a digest of the content behind them.
PATHS_WITH_DIGEST = ["data.{train,val}_files", *CODE_KEYS]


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
    digests = inputs | hidden_digests(config, also=record.inputs)
    for name in sorted(digests.keys() & record.inputs.keys()):
        if digests[name] == record.inputs[name]:
            changes.pop(name, None)  # The same value is only written in another way.
        elif OF_FUNCTIONS in digests[name] and OF_FUNCTIONS not in record.inputs[name]:
            warn_once(
                name,
                "warning: The checkpoint has another kind of digest for %s, so it cannot tell "
                "whether your functions have changed.",
                name.replace("the file of ", ""),
            )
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
