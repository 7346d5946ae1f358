"""Find a model's files, on disk or on the hub."""

import json
import re
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from config.log import log
from config.system.machine import is_reachable
from config.system.paths import MODEL_FOLDER, by_step

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken"]
# These are the small files that belong to the model. Its folder may also hold a user's logs or data.
DESCRIPTION_NAMES = re.compile(r"config|token|vocab|merges|chat_template|tekken|\.(py|model)$")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
DEQUANTIZED = ("mxfp4", "fp8", "fbgemm_fp8")


def model_folder(path: str, key: str, *, weights: bool = True) -> Path:
    """Return the folder that `path` names, after downloading it if necessary. A cached model costs no call to the hub.

    A run folder stands for its newest checkpoint, and a checkpoint for the model that was exported into it. `key` is
    the config key that errors name. With `weights=False`, the config and the tokenizer are enough.
    """
    folder = Path(path).expanduser()
    if not folder.is_dir():
        if folder.is_file():
            raise UserError(f"{key}: {path} is a file. Name the model's folder, the one that holds config.json.")
        if path.startswith(("/", ".", "~")) or path.count("/") > 1:
            raise UserError(f"{key}: there is no folder {folder.absolute()}. Check the path.")
        folder = _from_hub(path, key, weights)
    if not (folder / "config.json").is_file():
        folder = _exported_model(folder, key)
    if not (folder / "config.json").is_file():
        raise UserError(f"{key}: {folder} holds no config.json. Name a folder in Hugging Face's format.")
    if weights and not weight_files(folder):
        raise UserError(f"{key}: {folder} lacks model.safetensors or some of its shards. Copy or download it again.")
    return folder.absolute()


def _exported_model(folder: Path, key: str) -> Path:
    """Return the model inside a run folder or a checkpoint. Any other folder is returned as it is."""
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
        if index.is_file() and not (folder / name).is_file():  # As in transformers, a single file comes first.
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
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
    """Return the `quantization_config` of a model's files, if any. Raise unless loading can undo it."""
    config = json.loads((folder / "config.json").read_bytes())
    found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    if found and found.get("quant_method") not in DEQUANTIZED and found.get("format") != "float-quantized":
        raise UserError(
            f"The model in {folder} is quantized with {found.get('quant_method')}, and only MXFP4 and FP8 can be "
            "dequantized for training. Name its full-precision release."
        )
    return found


def is_available_offline(path: str) -> bool:
    """Return whether `model_folder` would download nothing."""
    return Path(path).expanduser().is_dir() or bool(_cached(path, weights=True))


def _cached(repository: str, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config_file = try_to_load_from_cache(repository, "config.json")
    if isinstance(config_file, str) and _is_complete(Path(config_file).parent, weights):
        return Path(config_file).parent
    return None


def _is_complete(folder: Path, weights: bool) -> bool:
    return any(folder.glob("tokenizer*")) and (not weights or bool(weight_files(folder)))


def _lacks_image_processor(folder: Path) -> bool:
    """Return whether the model sees images but has no processor, as after caching only its weights and tokenizer."""
    return "vision_config" in json.loads((folder / "config.json").read_bytes()) and not has_image_processor(folder)


def require_hub() -> None:
    """Raise within seconds if the hub is out of reach, where its own client would retry for minutes."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise ConnectionError("HF_HUB_OFFLINE is set")
    timeout_s = constants.HF_HUB_ETAG_TIMEOUT
    if not is_reachable(constants.ENDPOINT, timeout_s):
        raise ConnectionError(f"it cannot be reached within the {timeout_s} s of HF_HUB_ETAG_TIMEOUT")


def _from_hub(repository: str, key: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    cached = None
    try:
        cached = _cached(repository, weights)
        if cached and not _lacks_image_processor(cached):
            return cached
        require_hub()
        if weights:
            log.info("Downloading %s.", repository)
        weight_formats = [["model*.safetensors"], ["pytorch_model*.bin"]] if weights else [[]]
        for patterns in weight_formats:
            folder = Path(snapshot_download(repository, allow_patterns=SMALL_FILES + patterns, ignore_patterns="*/*"))
            if _is_complete(folder, weights):
                break
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the system's.
        if cached:  # It is enough for text.
            return cached
        raise UserError(
            f"{key}: {repository} is not a local folder, and the hub did not supply it ({first_line(error)}). "
            "Check the name and, for a gated model, HF_TOKEN. For a node without internet, cache the model "
            "beforehand with `python -m trainer.doctor --fetch` and the same overrides."
        ) from None
    return folder
