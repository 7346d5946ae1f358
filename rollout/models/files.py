"""Find a model's files, on disk or on the hub."""

import json
from pathlib import Path

from config.errors import UserError, first_line
from config.log import log
from config.system.machine import is_reachable
from config.system.paths import MODEL_FOLDER, by_step

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken"]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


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
        index = folder / f"{name}.index.json"
        names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index.is_file() else [name]
        if all((folder / shard).is_file() for shard in names):
            return [folder / shard for shard in names]
    return []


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

    try:
        if cached := _cached(repository, weights):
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
        raise UserError(
            f"{key}: {repository} is not a local folder, and the hub did not supply it ({first_line(error)}). "
            "Check the name and, for a gated model, HF_TOKEN. For a node without internet, cache the model "
            "beforehand with `python -m trainer.doctor --fetch` and the same overrides."
        ) from None
    return folder
