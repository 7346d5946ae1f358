"""From the files that a launch line names to its training and validation rows."""

import functools
from collections.abc import Iterator

import numpy as np

from config.errors import UserError
from config.schema import Config, DataConfig
from reward.tools.pool import read_schemas
from rollout.tokenizer import Tokenizer
from trainer.console.bars import Bar, bar
from trainer.data.custom import custom_rows
from trainer.data.demonstrations import DemonstrationSet, read_demonstration
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import read_example
from trainer.data.files import PlacedRow, find_files, read_rows
from trainer.data.image_processing import ImageProcessing
from trainer.data.prompts import PromptSet
from trainer.data.store import ExampleStore


def load_splits(config: Config, tokenizer: Tokenizer) -> tuple[PromptSet, PromptSet]:
    data = config.data
    kind, read = (DemonstrationSet, read_demonstration) if config.supervised else (PromptSet, read_example)
    tools = (
        read_schemas(config.rollout.multi_turn, config.reward.startup_timeout_s) if config.rollout.has_tools else None
    )
    encoder = PromptEncoder(data, tokenizer, ImageProcessing.of(tokenizer, data), tools)
    read_row = functools.partial(read, config=config, sees=bool(encoder.images))
    stores, problems = [], []
    unused = config.trainer.val_only and not data.val_fraction
    for key, patterns in (("data.train_files", [] if unused else data.train_files), ("data.val_files", data.val_files)):
        try:
            with bar("reading data") as show:
                stores.append(ExampleStore(_rows_of(patterns, key, data, tokenizer, show), data, read_row))
            if patterns and not len(stores[-1]):
                problems.append(f"{key}: there are no rows in {', '.join(patterns)}.")
        except UserError as error:
            problems += error.problems
    if problems:
        raise UserError(*dict.fromkeys(problems))
    training, validation = stores
    training_rows, validation_rows = np.arange(len(training)), np.arange(len(validation))
    if data.val_fraction:
        held_out = max(1, round(data.val_fraction * len(training)))
        order = np.random.default_rng(data.seed or 0).permutation(len(training))
        validation, validation_rows, training_rows = training, np.sort(order[:held_out]), np.sort(order[held_out:])
    return (
        kind("train", training, training_rows, data, encoder),
        kind("val", validation, validation_rows, data, encoder),
    )


def _rows_of(patterns: list[str], key: str, config: DataConfig, tokenizer: Tokenizer, show: Bar) -> Iterator[PlacedRow]:
    if config.custom_cls.path and patterns:
        yield from custom_rows(patterns, config, tokenizer.backend, show)
        return
    files, done = find_files(patterns, key), 0

    def show_within_file(share: float) -> None:
        show((done + share) / len(files))

    for file in files:
        yield from read_rows(file, config.max_row_bytes, show_within_file)
        done += 1
