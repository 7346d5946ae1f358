"""Rows from the user's own data set class, which is built as verl builds it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from config.errors import UserError, first_line
from config.schema import DataConfig
from config.system.user_code import accepted_arguments, callable_in, import_file, own_folder_first
from reward.function import plain
from reward.verl_imports import stand_in_for_verl
from trainer.console.bars import Bar
from trainer.data.files import PlacedRow

KEY = "data.custom_cls"


def custom_rows(files: list[str], config: DataConfig, tokenizer: Any, show: Bar) -> Iterator[PlacedRow]:
    file, name = Path(config.custom_cls.path or ""), config.custom_cls.name
    stand_in_for_verl()
    with own_folder_first(file):
        kind = callable_in(import_file(file, f"{KEY}.path"), name, f"{KEY}.name")
    offered = {
        "data_files": files,
        "tokenizer": tokenizer,
        "processor": None,
        "config": OmegaConf.create(dataclasses.asdict(config) | config.custom_cls.options),
        "max_samples": -1,
    }
    place = f"{name}(...)"
    try:
        dataset = kind(**accepted_arguments(kind, offered))
        for index in range(rows := len(dataset)):
            show(index / rows)
            place = f"{name}, row {index + 1}"
            yield place, _as_row(dataset[index], config, tokenizer)
    except Exception as error:
        raise UserError(f"{KEY}: {place} of {file} failed: {type(error).__name__}: {first_line(error)}") from None


def _as_row(item: Any, config: DataConfig, tokenizer: Any) -> Any:
    row = plain({k: v for k, v in item.items() if k not in ("input_ids", "attention_mask", "position_ids")})
    row |= {name: item[name] for name in [config.image_key] if name in item}
    messages, token_ids = row.pop("raw_prompt", None), row.pop("raw_prompt_ids", None)
    if messages or token_ids:
        row[config.prompt_key] = messages or tokenizer.decode(token_ids)
    return row
