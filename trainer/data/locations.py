"""Find the files that a path, a glob, a folder or a name on the Hugging Face Hub stands for."""

import glob
import json
import re
from pathlib import Path

from config.errors import UserError, first_line
from trainer.data.harbor_tasks import task_file, task_files
from trainer.data.hub import HubDataset

HUB_NAME = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)(?::(?P<subset>[^:@]+))?@(?P<split>[\w.]+)(?:@(?P<revision>[\w./-]+))?"
)
DEFAULT_SPLITS = {"data.val_files": ("validation", "test")}


def find_files(pattern: str, key: str) -> list[Path]:
    """Return the files that one entry of a list stands for. Errors cite the config `key`."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        return task_files(path) or _files_in(path, None, key)
    if path.exists():
        return [path]
    if matches := sorted(map(Path, glob.iglob(str(path), recursive=True))):  # noqa: PTH207
        return [file for one in matches for file in (task_file(one) if one.is_dir() else [one])]
    folder, _, split = str(path).rpartition("@")
    if folder and Path(folder, "dataset_dict.json").is_file():
        return _files_in(Path(folder), split, key)
    if name := HUB_NAME.fullmatch(pattern):
        fix = f"Download it elsewhere, and name its files in {key}."
        data_set = HubDataset(name["repository"], name["revision"], fix)
        return data_set.files(name["subset"], name["split"])
    raise UserError(
        f"{key}: there is no file {path.absolute()}. Check the path. A data set on the hub is "
        "written as owner/name@split."
    )


def _files_in(folder: Path, split: str | None, key: str) -> list[Path]:
    """Return the files of a folder from `save_to_disk`, or the parts of one Parquet table."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            wanted = [split] if split else DEFAULT_SPLITS.get(key, ("train",))
            if not (found := next((name for name in wanted if name in splits), None)):
                raise UserError(
                    f"{key}: {folder} has no split {' or '.join(wanted)}. Name one of "
                    f"{', '.join(splits)}, as in {folder}@{splits[0]}."
                )
            folder /= found
        if (folder / "state.json").is_file():
            entries = json.loads((folder / "state.json").read_bytes())["_data_files"]
            return [folder / entry["filename"] for entry in entries]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{key}: the index of {folder} cannot be read ({first_line(error)}). Save it again."
        ) from None
    # Any other folder might hold both the training and the test file.
    if parts := sorted(folder.glob("*=*/**/*.parquet")) or sorted(folder.glob("part[-.]*.parquet")):
        return parts
    raise UserError(f"{key}: {folder} is a folder. Name its files, as in '{folder}/*.parquet'.")
