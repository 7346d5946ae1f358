"""Find a model's files, on disk or on the hub."""

import json
from pathlib import Path

from config.errors import UserError, first_line

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken"]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def model_folder(path: str, key: str, *, weights: bool = True) -> Path:
    """The folder that `path` names, downloaded if need be. A cached model costs no call to the hub."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        if folder.is_file():
            raise UserError(f"{key}: {path} is a file. Name the model's folder, the one that holds config.json.")
        if path.startswith(("/", ".", "~")) or path.count("/") > 1:
            raise UserError(f"{key}: there is no folder {folder.absolute()}. Check the path.")
        folder = _from_hub(path, key, weights)
    if not (folder / "config.json").is_file():
        raise UserError(f"{key}: {folder} holds no config.json. Name a folder in Hugging Face's format.")
    if weights and not weight_files(folder):
        raise UserError(f"{key}: {folder} lacks model.safetensors or some of its shards. Copy or download it again.")
    return folder.absolute()


def weight_files(folder: Path) -> list[Path]:
    """All of the weights, or nothing if a shard is missing."""
    for name in WEIGHT_FILES:
        index = folder / f"{name}.index.json"
        names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index.is_file() else [name]
        if all((folder / shard).is_file() for shard in names):
            return [folder / shard for shard in names]
    return []


def _from_hub(repository: str, key: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    def is_whole(folder: Path) -> bool:
        return any(folder.glob("tokenizer*")) and (not weights or bool(weight_files(folder)))

    try:
        cached = try_to_load_from_cache(repository, "config.json")
        if isinstance(cached, str) and is_whole(Path(cached).parent):
            return Path(cached).parent
        for patterns in (["model*.safetensors"], ["pytorch_model*.bin"]) if weights else ([],):
            folder = Path(snapshot_download(repository, allow_patterns=SMALL_FILES + patterns, ignore_patterns="*/*"))
            if is_whole(folder):
                break
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the system's.
        raise UserError(
            f"{key}: {repository} is no folder here, and the hub did not supply it ({first_line(error)}). "
            "Check the name, the network and, for a gated model, HF_TOKEN."
        ) from None
    return folder
