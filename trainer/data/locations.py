"""Find the files that a path, a glob, a folder or a name on the Hugging Face Hub stands for."""

import glob
import json
import re
from pathlib import Path

from config.errors import UserError, first_line
from trainer.data.hub import HubDataset

HUB_NAME = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)(?::(?P<subset>[^:@]+))?@(?P<split>[\w.]+)(?:@(?P<revision>[\w./-]+))?"
)
DEFAULT_SPLITS = {"data.val_files": ("validation", "test")}


def find_files(patterns: list[str], key: str) -> list[Path]:
    """Return the files of all patterns. Errors cite the config `key`."""
    files, problems = list[Path](), list[str]()
    for pattern in patterns:
        try:
            files += _files_of(pattern, key)
        except UserError as error:
            problems += error.problems
    if problems:
        raise UserError(*problems)
    return files


def _files_of(pattern: str, key: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_dir():
        return _files_in(path, None, key)
    found = glob.iglob(str(path), recursive=True)  # noqa: PTH207
    if matches := [path] if path.exists() else sorted(map(Path, found)):
        return sorted(path.glob("*=*/**/*.parquet")) or [
            file for file in matches if not file.is_dir()
        ]
    folder, _, split = str(path).rpartition("@")
    if folder and Path(folder, "dataset_dict.json").is_file():
        return _files_in(Path(folder), split, key)
    if on_hub := HUB_NAME.fullmatch(pattern):
        return _files_on_hub(key, **on_hub.groupdict())
    hint = (
        f" For a data set on the hub, name its split: {pattern}@train."
        if HUB_NAME.fullmatch(f"{pattern}@a") and not path.suffix
        else ""
    )
    raise UserError(f"{key}: there is no file {path.absolute()}. Check the path.{hint}")


def _files_in(folder: Path, split: str | None, key: str) -> list[Path]:
    """Return the files of a folder that `save_to_disk` has written, or that holds the parts of one
    Parquet table."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            wanted = [split] if split else DEFAULT_SPLITS.get(key, ("train",))
            if not (found := next((name for name in wanted if name in splits), None)):
                fix = f"Name one of {', '.join(splits)}, as in {folder}@{splits[0]}."
                raise UserError(f"{key}: {folder} has no split {' or '.join(wanted)}. {fix}")
            folder /= found
        if (folder / "state.json").is_file():
            return [
                folder / entry["filename"]
                for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]
            ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{key}: the index of {folder} cannot be read ({first_line(error)}). Save it again."
        ) from None
    # Any other folder might hold both the training and the test file.
    if parts := sorted(folder.glob("*=*/**/*.parquet")) or sorted(folder.glob("part[-.]*.parquet")):
        return parts
    raise UserError(f"{key}: {folder} is a folder. Name its files, as in '{folder}/*.parquet'.")


def _files_on_hub(
    key: str, repository: str, subset: str | None, split: str, revision: str | None
) -> list[Path]:
    fix = f"Download it elsewhere, and name its files in {key}."
    return HubDataset(repository, revision, fix).files(subset, split)


def hub_files(repository: str, patterns: list[str], fix: str) -> list[Path]:
    """Download a hub data set's files, and return those of the first pattern that has any.

    An error ends with `fix`.
    """
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        # This also works on a mirror that cannot list.
        if len(patterns) == 1 and not glob.has_magic(patterns[0]):
            return [Path(hf_hub_download(repository, patterns[0], repo_type="dataset"))]
        folder = Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
        files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
        cause = f"it has no file such as {patterns[0]}"
    except Exception as error:
        # The hub's client raises its own errors, its HTTP library's and the system's.
        files, cause = [], first_line(error)
    if not files:
        raise UserError(f"The hub did not supply {repository} ({cause}). {fix}")
    return files
