"""Settings of rows, prompts and their order."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import section, setting


@dataclass(frozen=True)
class CustomDatasetConfig:
    path: str | None = setting(None, "Python file with a class that reads the rows")
    name: str = setting("RLHFDataset", "Name of that class")
    options: dict[str, Any] = setting({}, "Further entries of the config that it is given")


@dataclass(frozen=True)
class DemonstrationsConfig:
    """The keys under `data` that SFT alone reads."""

    messages_key: str = setting("messages", "SFT: column that holds a conversation")
    tools_key: str = setting("tools", "SFT: column that holds its tools' schemas")
    enable_thinking_key: str = setting("enable_thinking", "SFT: column that sets this variable of the chat template")
    use_messages: bool | None = setting(None, "SFT: read conversations, not pairs; null is wherever a row has one")
    response_key: str = setting("answer", "SFT: column that holds the response to data.prompt_key")
    prompt_dict_keys: list[str] = setting([], "SFT: fields that lead to the prompt, if its column is a struct")
    response_dict_keys: list[str] = setting([], "SFT: the same for the response")
    max_length: int = setting(1024, "SFT: limit on a whole example in tokens", at_least=2)


@dataclass(frozen=True)
class DataConfig(DemonstrationsConfig):
    train_files: list[str] = setting([], "Training files or globs: Parquet, JSON or JSON Lines")
    val_files: list[str] = setting([], "Validation files or globs")
    val_fraction: float = setting(0.0, "Share of the training rows held out for validation", at_least=0, at_most=0.99)
    train_max_samples: int = setting(-1, "Training rows to use; -1 is all", at_least=-1)
    val_max_samples: int = setting(-1, "Validation rows to use; -1 is all", at_least=-1)
    train_batch_size: int = setting(1024, "Prompts per step (for SFT, examples), global", at_least=1)
    gen_batch_size: int | None = setting(
        None, "Prompts per round of dynamic sampling, global", at_least=1, follows="data.train_batch_size"
    )
    max_prompt_length: int = setting(512, "Limit on a prompt in tokens, after the chat template", at_least=1)
    max_response_length: int = setting(512, "Limit on a response in tokens", at_least=1)
    filter_overlong_prompts: bool = setting(False, "Drop rows whose prompt is over the limit")
    truncation: Literal["error", "left", "right", "middle"] = setting(
        "error", "Which part of an over-long prompt is cut; error refuses it"
    )
    prompt_key: str = setting("prompt", "Column that holds the prompt")
    answer_key: str | None = setting(None, "Column that holds the ground truth; null is reward_model.ground_truth")
    reward_fn_key: str = setting("data_source", "Column that selects the scorer")
    image_key: str = setting("images", "Column that holds images, one for each <image> in the text")
    image_dir: str | None = setting(None, "Folder in which relative paths of images start")
    min_pixels: int | None = setting(None, "Smaller images are enlarged; null is the model's own bound", at_least=1)
    max_pixels: int | None = setting(None, "Larger images are shrunk; null is the model's own bound", at_least=1)
    format_prompt: str | None = setting(None, "Jinja file that words a text prompt, which it gets as content")
    video_key: str = setting("videos", "Column that holds videos; a row that has any is refused")
    system_prompt: str | None = setting(None, "System message for the rows that have none")
    apply_chat_template: bool | None = setting(
        None, "Whether prompts go through the chat template; auto spares those that are finished text"
    )
    apply_chat_template_kwargs: dict[str, Any] = setting({}, "Variables for the chat template")
    shuffle: bool = setting(True, "Visit training rows in a new random order each epoch")
    seed: int | None = setting(
        None, "Seed of that order, of subsets and of the split", at_least=0, follows="trainer.seed"
    )
    max_row_bytes: int = setting(2**25, "Limit on the size of one row, in bytes", at_least=1)
    max_row_depth: int = setting(32, "Limit on the nesting of one row", at_least=1, at_most=400)
    custom_cls: CustomDatasetConfig = section(CustomDatasetConfig)
