"""Read rows from the user's own data set class, which is constructed as in verl."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from config.errors import UserError, first_line
from config.schema import DataConfig
from config.user_code import accepted_arguments, callable_in, import_file, user_imports_first
from reward.verl_imports import stand_in_for_verl
from tandem_internal.json_values import to_json_value
from trainer.console.bars import Bar
from trainer.data.rows import LocatedRow

KEY = "data.custom_cls"
TENSORS = ("input_ids", "attention_mask", "position_ids")


def custom_rows(
    files: list[str], config: DataConfig, tokenizer: Any, show: Bar
) -> Iterator[LocatedRow]:
    """Construct the user's class on `files`, and yield each item as a row with its location."""
    file, name = Path(config.custom_cls.path or ""), config.custom_cls.name
    stand_in_for_verl()
    with user_imports_first(file):
        dataset_class = callable_in(import_file(file, f"{KEY}.path"), name, f"{KEY}.name")
    arguments = {
        "data_files": files,
        "tokenizer": tokenizer,
        "processor": None,
        "config": OmegaConf.create(dataclasses.asdict(config) | config.custom_cls.options),
        "max_samples": -1,
    }
    location = f"{name}(...)"
    try:
        dataset = dataset_class(**accepted_arguments(dataset_class, arguments))
        for index in range(row_count := len(dataset)):
            show(index / row_count)
            location = f"{name}, row {index + 1}"
            yield location, _as_row(dataset[index], config, tokenizer)
    except Exception as error:
        raise UserError(
            f"{KEY}: {location} of {file} failed: {type(error).__name__}: {first_line(error)}"
        ) from None


def _as_row(item: Any, config: DataConfig, tokenizer: Any) -> Any:
    """Convert an item in the form of verl's `RLHFDataset` back to a row of a data file."""
    row = to_json_value({name: value for name, value in item.items() if name not in TENSORS})
    if config.image_key in item:
        row[config.image_key] = item[config.image_key]
    messages, token_ids = row.pop("raw_prompt", None), row.pop("raw_prompt_ids", None)
    if messages or token_ids:
        row[config.prompt_key] = messages or tokenizer.decode(token_ids)
    return row
