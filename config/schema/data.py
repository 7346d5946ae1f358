"""Settings for datasets and prompts."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import section, setting


@dataclass(frozen=True)
class CustomDatasetConfig:
    """A user's dataset class, which replaces the built-in file reader."""

    path: str | None = setting(None)
    """Python file that defines a custom dataset class."""
    name: str = setting("RLHFDataset")
    """Name of the dataset class in that file."""
    options: dict[str, Any] = setting({})
    """Extra entries for the config that the dataset class receives."""


@dataclass(frozen=True)
class CsvConfig:
    """How CSV and TSV files are read."""

    delimiter: str | None = setting(None)
    """Character between the columns; null is a comma in .csv files and a tab in .tsv files."""
    encoding: str = setting("utf8")
    """Encoding of the files, such as cp1252 or utf-16."""
    quoted: bool = setting(True)
    """Whether a cell may stand in double quotes, as spreadsheets write it; false reads quotes as
    plain text."""
    skip_rows: int = setting(0, at_least=0)
    """Number of lines above the header."""
    parse_answers: bool | None = setting(None)
    """Whether an answer such as ['a', 'b'] is a list, and not text; null refuses one that pandas
    may have saved."""


@dataclass(frozen=True)
class SamplerConfig:
    """A user's class that chooses the next prompts."""

    class_path: str | None = setting(None)
    """Python file with a class that chooses the next prompts, in place of shuffled epochs."""
    class_name: str | None = setting(None)
    """Name of the sampler class in that file."""


@dataclass(frozen=True)
class SftDataConfig:
    """The keys of the `data` section that SFT reads and RL does not. Preferences share some."""

    messages_key: str = setting("messages")
    """Not in RL: column that holds the conversation."""
    tools_key: str = setting("tools")
    """Not in RL: column that holds the conversation's tool schemas."""
    enable_thinking_key: str = setting("enable_thinking")
    """Not in RL: column that sets the chat template's enable_thinking variable."""
    use_messages: bool | None = setting(None)
    """SFT only: read conversations instead of prompt-response pairs; null does so for each row that
    has one."""
    response_key: str = setting("answer")
    """SFT only: column that holds the response to the prompt in data.prompt_key."""
    prompt_dict_keys: list[str] = setting([])
    """Not in RL: path of nested fields to the prompt, if its column is a struct."""
    response_dict_keys: list[str] = setting([])
    """SFT only: path of nested fields to the response, if its column is a struct."""
    max_length: int = setting(1024, at_least=2)
    """Not in RL: maximum length of an example in tokens, prompt and response together."""


@dataclass(frozen=True)
class PreferenceDataConfig:
    """The keys of the `data` section that name the columns of preferences."""

    chosen_key: str = setting("chosen")
    """Column that holds the better side of a pair."""
    rejected_key: str = setting("rejected")
    """Column that holds the worse side of a pair."""
    margin_key: str = setting("margin")
    """Column that holds the amount by which a reward model should score the chosen side higher."""
    completion_key: str = setting("completion")
    """Column that holds the reply of one of KTO's single rows."""
    label_key: str = setting("label")
    """Column that says whether that reply is good."""
    filter_bad_pairs: bool = setting(False)
    """Drop and count the rows with equal sides, an empty side or different prompts, instead of
    refusing them."""


@dataclass(frozen=True)
class DataConfig(PreferenceDataConfig, SftDataConfig):
    """The `data` section: dataset files, their columns, length limits and shuffling."""

    train_files: list[str] = setting([])
    """Training data: files in Parquet, JSON, CSV or Arrow, globs, saved data sets,
    owner/name@split on the hub, verifiers:NAME or reasoning-gym:NAME."""
    train_weights: list[float] = setting([], above=0)
    """Share of the batches for each entry of train_files; empty uses every row equally often."""
    val_files: list[str] = setting([])
    """Validation data, in the same forms."""
    val_fraction: float = setting(0.0, at_least=0, at_most=0.99)
    """Fraction of the training rows that is held out for validation."""
    generated_rows: int = setting(10_000, at_least=2)
    """Tasks to draw from reasoning-gym or from an endless verifiers taskset, including those that
    are held out."""
    train_max_samples: int = setting(-1, at_least=-1)
    """Maximum number of training rows to use; -1 uses all."""
    val_max_samples: int = setting(-1, at_least=-1)
    """Maximum number of validation rows to use; -1 uses all."""
    train_batch_size: int = setting(1024, at_least=1)
    """Global batch size: prompts per training step, or examples or pairs outside RL."""
    gen_batch_size: int | None = setting(None, at_least=1, follows="data.train_batch_size")
    """Prompts per generation batch in dynamic sampling, over all devices."""
    max_prompt_length: int = setting(512, at_least=1)
    """Maximum prompt length in tokens, after the chat template is applied."""
    max_response_length: int = setting(512, at_least=1)
    """Maximum response length in tokens."""
    filter_overlong_prompts: bool = setting(False)
    """Drop the rows whose prompt is longer than max_prompt_length."""
    truncation: Literal["error", "left", "right", "middle"] = setting("error")
    """Which part of an overlong prompt is cut off; error refuses the prompt instead."""
    prompt_key: str = setting("prompt")
    """Column that holds the prompt."""
    answer_key: str | None = setting(None)
    """Column that holds the ground truth; null reads reward_model.ground_truth."""
    reward_fn_key: str = setting("data_source")
    """Column whose value selects the reward function."""
    reward_style_key: str | None = setting("style")
    """Field of the reward_model column that asks for a rule or a reward model; null ignores it."""
    agent_name_key: str | None = setting("agent_name")
    """Column that names a row's agent; null ignores such a column."""
    image_key: str = setting("images")
    """Column that holds the images, one for each <image> in the text."""
    image_dir: str | None = setting(None)
    """Base folder for relative image paths."""
    min_pixels: int | None = setting(None, at_least=1)
    """Images with fewer pixels are scaled up; null uses the model's own minimum."""
    max_pixels: int | None = setting(None, at_least=1)
    """Images with more pixels are scaled down; null uses the model's own maximum."""
    format_prompt: str | None = setting(None)
    """Jinja template file that formats a text prompt, which it receives as the variable content."""
    video_key: str = setting("videos")
    """Column that holds videos. Videos are not supported, so a row that has any is refused."""
    system_key: str | None = setting("system")
    """Column that holds a row's system message; null ignores such a column."""
    system_prompt: str | None = setting(None)
    """System message for the rows that have none."""
    apply_chat_template: bool | None = setting(None)
    """Whether to apply the chat template to prompts; null or auto skips those that are already
    formatted text."""
    apply_chat_template_kwargs: dict[str, Any] = setting({})
    """Extra variables for the chat template, such as enable_thinking."""
    shuffle: bool = setting(True)
    """Shuffle the training rows in each epoch."""
    seed: int | None = setting(None, at_least=0, follows="trainer.seed")
    """Seed for shuffling, subsampling and the validation split."""
    max_row_bytes: int = setting(2**25, at_least=1)
    """Maximum size of one row in bytes."""
    max_row_depth: int = setting(32, at_least=1, at_most=400)
    """Maximum nesting depth of one row."""
    custom_cls: CustomDatasetConfig = section(CustomDatasetConfig)
    csv: CsvConfig = section(CsvConfig)
    sampler: SamplerConfig = section(SamplerConfig)
