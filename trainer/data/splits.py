"""Load the training and validation splits from the files that the config names."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from config.errors import UserError, raise_problems
from config.schema import Config, DataConfig
from config.schema.environments import Membership
from config.schema.library_tasks import LibraryTasks
from rollout.batch import Array
from rollout.environments.tools.client import read_schemas
from rollout.tokenizer import Tokenizer
from trainer.console.bars import Bar, bar
from trainer.data.blocks import Block
from trainer.data.custom import custom_rows
from trainer.data.demonstrations import DemonstrationSet, read_demonstration
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import Example, read_example
from trainer.data.files import read_parts
from trainer.data.headers import Headers
from trainer.data.identity import IDENTITY, locate
from trainer.data.image_processing import ImageProcessing
from trainer.data.library_rows import LibraryRows
from trainer.data.locations import find_files
from trainer.data.plain_rows import PlainRowCheck
from trainer.data.preference_layouts import preference_columns
from trainer.data.preference_rows import PreferenceReader
from trainer.data.preferences import PreferenceSet, RewardPairSet
from trainer.data.prompts import PromptSet
from trainer.data.rows import LocatedRow, Row
from trainer.data.sft_layouts import CONVERSATION_COLUMNS
from trainer.data.shared_files import own_rows
from trainer.data.store import ExampleStore
from trainer.data.template_fit import TemplateFit
from trainer.data.tool_structs import ToolStructs
from trainer.data.unread_fields import UnreadFields


def load_splits(
    config: Config, tokenizer: Tokenizer, run: Config | None = None
) -> tuple[PromptSet, PromptSet]:
    """Return the training and the validation split.

    The problems of all files are raised together. `run` is that of which `config` is a part.
    """
    data, membership = config.data, config.membership
    split_class = _split_class(config)
    tools = None
    if config.rollout.has_tools:
        tools = read_schemas(
            config.rollout.multi_turn,
            config.reward.startup_timeout_s,
            config.rollout.agent.pass_env,
        )
    encoder = PromptEncoder(data, tokenizer, ImageProcessing.of(tokenizer, data), tools)
    fit = TemplateFit(encoder, config.supervised)
    read_row = (_preference_reader if config.reads_pairs else _row_reader)(config, encoder, fit)
    check = None if config.supervised else PlainRowCheck(config, fit, bool(encoder.images))
    members = (run or config).by_environment.values()
    library_rows = LibraryRows(config, [own for own in members if own is not config])
    stores, problems = [], []
    train_files = data.train_files if config.trains or data.val_fraction else []
    for key, patterns in (("data.train_files", train_files), ("data.val_files", data.val_files)):
        try:
            with bar("reading data") as show:
                data_sets = _data_sets(patterns, key, data, tokenizer, library_rows, show)
                if membership.name and data.agent_name_key:
                    pairs = zip(data_sets, patterns, strict=False)
                    data_sets = [own_rows(*pair, data.agent_name_key, membership) for pair in pairs]
                stores.append(ExampleStore(data_sets, data, read_row, check))
            # Shared validation rows need not include some for each environment.
            is_shared = any(len(membership.readers_of(pattern)) > 1 for pattern in patterns)
            if patterns and not len(stores[-1]) and not (is_shared and key == "data.val_files"):
                problems.append(f"{key}: there are no rows in {', '.join(patterns)}.")
        except UserError as error:
            problems += error.problems
    raise_problems(problems)
    training = stores[0]
    if not data.val_fraction:
        whole = [(store, np.arange(len(store))) for store in stores]
        return _measured(split_class, whole, encoder, membership)
    order = np.random.default_rng(data.seed or 0).permutation(len(training))
    held_out = order[: max(1, round(data.val_fraction * len(training)))]
    return _divided(split_class, training, held_out.tolist(), encoder, membership)


def _split_class(config: Config) -> type[PromptSet]:
    if config.reads_pairs:
        return RewardPairSet if config.trains_reward_model else PreferenceSet
    return DemonstrationSet if config.supervised else PromptSet


def _preference_reader(
    config: Config, encoder: PromptEncoder, fit: TemplateFit
) -> Callable[[str, Row], Example]:
    """Return the function that turns a row of preferences, with its location, into an example."""
    data = config.data
    columns = preference_columns(data)
    headers = Headers(data, is_sft=True, others=columns)
    structs = ToolStructs([data.prompt_key, *columns], data.tools_key)
    reader, unread = PreferenceReader(config, encoder, fit), UnreadFields(encoder)

    def read_row(location: str, row: Row) -> Example:
        example = reader.read(location, structs.as_written(location, headers.renamed(row)))
        for side in example.preference.sides.values() if example.preference else ():
            unread.observe(example._replace(messages=[*example.messages, *side]))
        return example

    return read_row


def _row_reader(
    config: Config, encoder: PromptEncoder, fit: TemplateFit
) -> Callable[[str, Row], Example]:
    """Return the function that turns a row of any file, with its location, into an example."""
    data = config.data
    headers = Headers(data, config.supervised)
    unread = UnreadFields(encoder)
    if config.supervised:
        columns = [data.messages_key, data.prompt_key, data.response_key, *CONVERSATION_COLUMNS]
        read, structs = read_demonstration, ToolStructs(columns, data.tools_key)
    else:
        read, structs = read_example, ToolStructs([data.prompt_key], None)

    def read_row(location: str, row: Row) -> Example:
        row = structs.as_written(location, headers.renamed(row))
        example = fit.fitted(read(location, row, config, accepts_images=bool(encoder.images)), row)
        if config.supervised:  # In RL, the reward function and the agent may read any field.
            unread.observe(example)
        return example

    return read_row


def _data_sets(
    patterns: list[str],
    key: str,
    config: DataConfig,
    tokenizer: Tokenizer,
    library_rows: LibraryRows,
    show: Bar,
) -> list[Iterator[LocatedRow | Block]]:
    """Return the rows of each pattern. A user's class reads them all as one data set."""
    if config.custom_cls.path and patterns:
        return [custom_rows(patterns, config, tokenizer.backend, show)]
    files = {one: find_files(one, key) for one in patterns if not LibraryTasks.of(one)}
    file_count = sum(len(files.get(pattern, ())) for pattern in patterns)
    files_done = itertools.count()

    def rows_of(pattern: str) -> Iterator[LocatedRow | Block]:
        if pattern not in files:
            yield from library_rows.rows(pattern, key)
            return
        for file, done in zip(files[pattern], files_done, strict=False):
            yield from read_parts(file, config, lambda part: show((done + part) / file_count))  # noqa: B023

    return list(map(rows_of, patterns))


def held_out_rows(validation: PromptSet) -> str:
    """Return the identities of the rows that `data.val_fraction` has held out, as text."""
    return validation.store.identities[validation.all_rows].tobytes().hex()


def split_as_before(training: PromptSet, held_out: str) -> tuple[PromptSet, PromptSet]:
    """Split the training files again, and hold out those of `held_out_rows` that remain."""
    wanted = np.frombuffer(bytes.fromhex(held_out), IDENTITY)
    found = locate(wanted, training.store.identities, distinct=True)
    rows = [row for row in found if row is not None]
    return _divided(type(training), training.store, rows, training.encoder, training.membership)


def _divided(
    split_class: type[PromptSet],
    store: ExampleStore,
    held_out: list[int],
    encoder: PromptEncoder,
    membership: Membership,
) -> tuple[PromptSet, PromptSet]:
    is_held_out = np.isin(np.arange(len(store)), held_out)
    parts = [(store, np.flatnonzero(~is_held_out)), (store, np.flatnonzero(is_held_out))]
    return _measured(split_class, parts, encoder, membership)


def _measured(
    split_class: type[PromptSet],
    parts: list[tuple[ExampleStore, Array]],
    encoder: PromptEncoder,
    membership: Membership,
) -> tuple[PromptSet, PromptSet]:
    """Return the two splits of these stores and rows. The problems of both are raised together."""
    splits: list[PromptSet] = []
    problems: list[str] = []
    for name, (store, rows) in zip(("train", "val"), parts, strict=True):
        try:
            splits.append(split_class(name, store, rows, encoder))
            splits[-1].membership = membership
        except UserError as error:
            problems += error.problems
    raise_problems(problems)
    return splits[0], splits[1]
