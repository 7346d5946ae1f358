"""Keep the rows that `data.val_fraction` has held out on their side when a run resumes."""

from typing import Any

from config.log import log
from config.schema import Config
from config.schema.environments import key_in
from config.show import stored_settings
from trainer.data.mixed_rows import MixedRows, mixed_splits
from trainer.data.prompts import PromptSet
from trainer.data.splits import held_out_rows, split_as_before
from trainer.storage.checkpoint import Checkpoint

SPLIT_KEYS = ("data.val_fraction", "data.seed")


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
