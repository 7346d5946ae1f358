"""Find a model's files, on disk or on the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from config.log import log
from rollout.models import hub
from tandem_internal.paths import MODEL_FOLDER, by_step

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken"]
# These are the small files that belong to the model. Its folder may also hold a user's logs or
# data.
DESCRIPTION_NAMES = re.compile(r"config|token|vocab|merges|chat_template|tekken|\.(py|model)$")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_SETTINGS = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
DEQUANTIZED = ("mxfp4", "fp8", "fbgemm_fp8")
BITSANDBYTES = "bitsandbytes"
NF4_MARK = "trained_from_nf4"
"""The key that marks what was trained on NF4 weights, in config.json or an adapter's metadata."""


def model_folder(path: str, key: str, *, weights: bool = True) -> Path:
    """Return the folder that `path` names, after downloading it if necessary.

    A cached model costs no call to the hub.

    A run folder stands for its newest checkpoint, and a checkpoint for the model that was exported
    into it. `key` is the config key that errors name. With `weights=False`, the config and the
    tokenizer are enough.
    """
    folder = Path(path).expanduser()
    if not folder.is_dir():
        if folder.is_file() or not _may_be_on_hub(path):
            raise UserError(
                f"{key}: there is no folder {folder.absolute()}. Check the path. It must name the "
                "folder that holds config.json."
            )
        folder = _from_hub(path, key, weights)
    if not (folder / "config.json").is_file():
        folder = _exported_model(folder, key)
    if not (folder / "config.json").is_file():
        _refuse_adapter(folder / ADAPTER_SETTINGS, path, key)
        raise UserError(
            f"{key}: {folder} holds no config.json. Name a folder in Hugging Face's format."
        )
    if weights and not weight_files(folder):
        raise UserError(
            f"{key}: {folder} lacks model.safetensors or some of its shards. Copy or download it "
            "again."
        )
    return folder.absolute()


def adapter_folder(path: str) -> Path:
    """Return the folder of the peft adapter that `path` names, downloading it if necessary."""
    folder = Path(path).expanduser()
    if folder.exists() or not _may_be_on_hub(path):
        return folder
    cached = hub.cached_folder(path, ADAPTER_SETTINGS)
    if cached and any((cached / name).is_file() for name in ADAPTER_WEIGHT_FILES):
        return cached
    with _explaining_failure(path, "lora_adapter_path"):
        hub.require_hub()
        if not (settings := hub.download(path, ADAPTER_SETTINGS)):
            raise FileNotFoundError(f"it has no {ADAPTER_SETTINGS}")
        hub.download_weights(path, settings.parent, ADAPTER_WEIGHT_FILES)
    return settings.parent


def _may_be_on_hub(path: str) -> bool:
    return not path.startswith(("/", ".", "~")) and path.count("/") <= 1


def _refuse_adapter(settings: Path | None, path: str, key: str) -> None:
    if settings and settings.is_file():
        base = json.loads(settings.read_bytes()).get("base_model_name_or_path") or "its base model"
        raise UserError(
            f"{key}: {path} is a LoRA adapter. Name {base} here, and the adapter in "
            "lora_adapter_path."
        )


def _exported_model(folder: Path, key: str) -> Path:
    """Return the model inside a run folder or a checkpoint.

    Any other folder is returned as it is.
    """
    checkpoint = next(iter(by_step(folder).values()), folder)
    if not (checkpoint / MODEL_FOLDER.parent).is_dir():
        return folder
    if not (checkpoint / MODEL_FOLDER).is_dir():
        raise UserError(
            f"{key}: {checkpoint} holds no finished model. Let its run finish, or make one with "
            f"`python -m trainer.export {checkpoint} MODEL`."
        )
    return checkpoint / MODEL_FOLDER


def weight_files(folder: Path) -> list[Path]:
    """Return all of a model's weight files, or an empty list if a shard is missing."""
    for name in WEIGHT_FILES:
        index, names = folder / f"{name}.index.json", [name]
        # As in transformers, a single file comes first.
        if index.is_file() and not (folder / name).is_file():
            names = hub.shard_names(index)
        if all((folder / shard).is_file() for shard in names):
            return [folder / shard for shard in names]
    return []


def description_files(folder: Path) -> list[Path]:
    """Return the files of a model's config, tokenizer, processor and remote code."""
    small = {file for pattern in SMALL_FILES for file in folder.glob(pattern)}
    return sorted(file for file in small if DESCRIPTION_NAMES.search(file.name))


def has_image_processor(folder: Path) -> bool:
    return any(folder.glob("*processor_config.json"))


def quantization_of(folder: Path) -> dict[str, Any]:
    """Return the `quantization_config` of a model's files, if any.

    Raise unless loading can undo it.
    """
    config = json.loads((folder / "config.json").read_bytes())
    text = config.get("text_config") or {}
    found = config.get("quantization_config") or text.get("quantization_config") or {}
    is_known = found.get("quant_method") in DEQUANTIZED or found.get("format") == "float-quantized"
    is_nf4 = found.get("load_in_4bit") and found.get("bnb_4bit_quant_type") == "nf4"
    if found and not (is_known or is_nf4):
        raise UserError(
            f"The model in {folder} is quantized with {found.get('quant_method')}, and only MXFP4, "
            "FP8 and bitsandbytes' NF4 can be dequantized for training. Name its full-precision "
            "release."
        )
    return found


def is_available_offline(path: str) -> bool:
    """Return whether `model_folder` would download no weights."""
    cached = hub.cached_folder(path, "config.json")
    return Path(path).expanduser().is_dir() or bool(cached and weight_files(cached))


def _is_complete(folder: Path) -> bool:
    """Return whether a cached folder needs no request.

    The weights are downloaded last, so they vouch for the rest.

    transformers, on the other hand, may have cached the weights without the tokenizer or the image
    processor.
    """
    sees_images = "vision_config" in json.loads((folder / "config.json").read_bytes())
    has_processor = has_image_processor(folder) or not sees_images
    return bool(weight_files(folder)) and any(folder.glob("tokenizer*")) and has_processor


def _from_hub(repository: str, key: str, weights: bool) -> Path:
    cached = hub.cached_folder(repository, "config.json")
    if cached and _is_complete(cached):
        return cached
    try:
        with _explaining_failure(repository, key):
            return _download(repository, key, weights)
    except UserError:
        # Without the hub, what is cached may do: a critic needs no tokenizer, and text needs no
        # image processor.
        if cached and (weight_files(cached) or (not weights and any(cached.glob("tokenizer*")))):
            return cached
        raise


def _download(repository: str, key: str, weights: bool) -> Path:
    if not (folder := hub.download_description(repository)):
        _refuse_adapter(hub.download(repository, ADAPTER_SETTINGS), repository, key)
        raise FileNotFoundError("it has no config.json")
    if weights and not weight_files(folder):
        log.info("Downloading %s.", repository)
        hub.download_weights(repository, folder, WEIGHT_FILES)
    return folder


@contextmanager
def _explaining_failure(repository: str, key: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # The hub's client raises its own errors, its HTTP library's and the system's.
        raise UserError(
            f"{key}: {repository} is not a local folder, and the hub did not supply it "
            f"({first_line(error)}). Check the name and, for a gated model, HF_TOKEN. For a node "
            "without internet, cache the model beforehand with `python -m trainer.doctor --fetch` "
            "and the same overrides."
        ) from None
