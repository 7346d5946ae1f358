"""Download the files of a data set on the Hugging Face Hub that `load_dataset` would read.

The library `datasets` is not a dependency, and would keep a second copy of the data.
"""

import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub  # Its parts load when first used, after a command has set variables.
import yaml

from config.errors import UserError, first_line
from config.log import log

Splits = dict[str, list[str]]
"""The patterns of each split's files."""
CARD, CARD_OVERRIDES = "README.md", ".huggingface.yaml"
# If a split has files of several formats, the commonest is read, or else the first of these.
FORMATS = {
    "parquet": "parquet",
    "arrow": "arrow",
    "jsonl": "json",
    "json": "json",
    "ndjson": "json",
    "csv": "csv",
    "tsv": "tsv",
}
NOT_DATA = {CARD, "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
GAP = "[-._ 0-9]"
FOLDER_PATTERNS = ("**/{}/**", f"**/{{}}{GAP}*/**", f"**/*{GAP}{{}}/**", f"**/*{GAP}{{}}{GAP}*/**")
FILE_PATTERNS = (f"**/{{}}{GAP}*", f"**/*{GAP}{{}}{GAP}*")
SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})[^/]*")
GLOB_PARTS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
FOLLOWED_OPTIONS = {"config_name", "data_files", "data_dir", "default", "description", "version"}


class HubDataset:
    """A repository at one revision. Its errors end with `fix`."""

    def __init__(self, repository: str, revision: str | None, fix: str) -> None:
        self._repository, self._fix = repository, fix
        self._where: dict[str, Any] = {
            "repo_id": repository,
            "repo_type": "dataset",
            "revision": revision,
        }
        self._listing_error = ""

    def files(self, subset: str | None, split: str) -> list[Path]:
        """Download a split's files, and return them in their order."""
        if configs := self._configs():
            folder, splits = self._splits_of(self._chosen(configs, subset))
        else:
            folder = self._subset_folder(subset) if subset else ""
            splits = self._splits_by_names(folder)
            if self._matching(folder, own := [f"**/{split}[-.]*", f"**/{split}/**"]):
                splits.setdefault(split, own)
        if split not in splits:
            raise self._error(f"it has no split {split}, only {', '.join(splits):.200}")
        names = self._data_files(folder, splits[split])
        if not configs:
            self._warn_of_several_subsets(names, split)
        return self._download_all(names)

    def files_matching(self, pattern: str) -> list[Path]:
        """Download the files that a glob stands for, whatever the card says."""
        return self._download_all(self._data_files("", [pattern]))

    def _data_files(self, folder: str, patterns: list[str]) -> list[str]:
        if not (names := _of_one_format(self._matching(folder, patterns))):
            raise self._error(f"no Parquet, Arrow, JSON or CSV file matches {patterns[0]}")
        if self._listing_error:
            self._require_all_shards(names)
        return names

    def _download_all(self, names: list[str]) -> list[Path]:
        try:
            with ThreadPoolExecutor(8) as threads:
                return list(threads.map(self._download, names))
        except Exception as error:
            # The client raises its own errors, its HTTP library's and the system's.
            raise self._error(first_line(error)) from None

    def _configs(self) -> dict[str, dict[str, Any]]:
        """Return the entries of the card's `configs` by their names."""
        try:
            card = self._card()
            metadata = (hub.metadata_load(card) or {}) if card else {}
            if CARD_OVERRIDES in self._names:
                metadata |= yaml.safe_load(self._download(CARD_OVERRIDES).read_bytes()) or {}
            return {str(one["config_name"]): one for one in metadata.get("configs") or []}
        except Exception as error:  # The client may fail, and a card may hold anything.
            raise self._error(f"its card cannot be read: {first_line(error)}") from None

    def _card(self) -> Path | None:
        from huggingface_hub import errors

        if CARD not in self._names and not self._listing_error:
            return None
        try:
            return self._download(CARD)
        except errors.LocalEntryNotFoundError:
            if CARD in self._names:
                raise
            if self._names and hub.try_to_load_from_cache(filename=CARD, **self._where) is None:
                log.warning(
                    f"warning: {self._repository}: its card is not in the cache, so its files are "
                    "chosen by their names."
                )
        except errors.EntryNotFoundError:
            pass
        return None

    def _chosen(self, configs: dict[str, dict[str, Any]], subset: str | None) -> dict[str, Any]:
        names = [subset] if subset else list(configs)
        if len(names) > 1:
            names = [name for name in names if name == "default" or configs[name].get("default")]
        if len(names) != 1 or names[0] not in configs:
            problem = f"has no subset {subset}" if subset else "has several subsets"
            raise UserError(
                f"{self._repository} {problem}. Name one of {', '.join(configs):.300}, as in "
                f"{self._repository}:{next(iter(configs))}@train."
            )
        config = configs[names[0]]
        if options := sorted(map(str, config.keys() - FOLLOWED_OPTIONS)):
            log.warning(
                f"warning: {self._repository}: Tandem does not follow its card's "
                f"{', '.join(options):.200}. For a table, see data.csv."
            )
        return config

    def _splits_of(self, config: dict[str, Any]) -> tuple[str, Splits]:
        """Return the folder of a card's config, and its splits within that."""
        folder, entries = str(config.get("data_dir") or ""), config.get("data_files")
        if entries is None:
            return folder, self._splits_by_names(folder)
        if all(isinstance(entry, str) for entry in _as_list(entries)):
            return folder, {"train": _as_list(entries)}
        try:
            return folder, {
                str(one["split"]): list(map(str, _as_list(one["path"]))) for one in entries
            }
        except (TypeError, KeyError):
            raise self._error(
                "each entry of its card's data_files needs a split and a path"
            ) from None

    def _subset_folder(self, subset: str) -> str:
        for folder in (subset, f"data/{subset}"):
            if self._matching(folder, ["**"]):
                return folder
        raise self._error(f"it has no subset {subset}")

    def _splits_by_names(self, folder: str) -> Splits:
        """Return the splits of the first convention that any file follows."""
        in_data = self._matching(folder, ["data/*"])
        shards = (SHARD.fullmatch(PurePosixPath(name).name) for name in in_data)
        if named := sorted({shard["stem"] for shard in shards if shard}):
            return {split: [f"data/{split}-{'[0-9]' * 5}-of-*"] for split in named}
        for forms in (FOLDER_PATTERNS, FILE_PATTERNS):
            splits = {
                split: [form.format(word) for word in words for form in forms]
                for split, words in KEYWORDS.items()
            }
            found = {split: own for split, own in splits.items() if self._matching(folder, own)}
            if found:
                return found
        return {"train": ["**"]}

    def _matching(self, folder: str, patterns: list[str]) -> list[str]:
        """Return the names that match, pattern by pattern. A plain name needs no listing."""
        names: list[str] = []
        for pattern in (str(PurePosixPath(folder, one)) for one in patterns):
            if not re.search(r"[*?\[]", pattern):
                names.append(pattern)
                continue
            # A hidden file counts only if the pattern asks for it.
            names += [
                name
                for name in filter(_regular_expression(pattern).fullmatch, self._names)
                if PurePosixPath(name).name not in NOT_DATA
                and _hidden_parts(name) == _hidden_parts(pattern)
            ]
        return list(dict.fromkeys(names))

    @cached_property
    def _names(self) -> list[str]:
        """The repository's files or, if the hub does not list them, those that are in the cache."""
        try:
            return sorted(hub.HfApi().list_repo_files(**self._where))
        except Exception as error:
            self._listing_error = first_line(error)
        try:
            cached = hub.snapshot_download(**self._where, local_files_only=True, allow_patterns=[])
        except Exception:
            return []
        files = filter(Path.is_file, Path(cached).rglob("*"))
        return sorted(file.relative_to(cached).as_posix() for file in files)

    def _download(self, name: str) -> Path:
        return Path(hub.hf_hub_download(filename=name, **self._where))

    def _require_all_shards(self, names: list[str]) -> None:
        """Raise if an interrupted download has left only some numbered files in the cache."""
        shards = Counter(
            shard.group("stem", "count") for shard in map(SHARD.fullmatch, names) if shard
        )
        for (stem, count), found in shards.items():
            if found < int(count):
                raise self._error(f"the cache has {found} of the {int(count)} files {stem}-*")

    def _warn_of_several_subsets(self, names: list[str], split: str) -> None:
        folders = (PurePosixPath(name).parent for name in names)
        subsets = sorted(
            {(folder.parent if folder.name == split else folder).name for folder in folders}
        )
        if len(subsets) > 1:
            log.warning(
                f"warning: {self._repository}@{split} stands for the subsets "
                f"{', '.join(subsets):.200} together. To choose one, write "
                f"{self._repository}:{subsets[-1]}@{split}."
            )

    def _error(self, cause: str) -> UserError:
        problem = f"The hub did not supply {self._repository} ({cause})."
        if self._listing_error:
            problem += f" Its files cannot be listed: {self._listing_error.rstrip('.')}."
        return UserError(f"{problem} {self._fix}")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _regular_expression(pattern: str) -> re.Pattern[str]:
    """Translate a glob. `fnmatch` would let a star match a slash."""
    parts = re.findall(r"\*\*/|\*\*|\[[^]]+\]|.", pattern)
    translated = (
        part.replace("[!", "[^")
        if part[0] == "[" and len(part) > 1
        else GLOB_PARTS.get(part) or re.escape(part)
        for part in parts
    )
    return re.compile("".join(translated))


def _hidden_parts(path: str) -> int:
    *folders, file = path.split("/")
    return sum(folder.startswith((".", "__")) for folder in folders) + file.startswith(".")


def _of_one_format(names: Iterable[str]) -> list[str]:
    by_format: dict[str, list[str]] = {kind: [] for kind in FORMATS.values()}
    for name in names:
        suffixes = PurePosixPath(name.lower()).name.split(".")[1:]
        if kind := next(filter(None, map(FORMATS.get, reversed(suffixes))), None):
            by_format[kind].append(name)
    return max(by_format.values(), key=len)
