"""Download the files of a data set on the Hugging Face Hub that `load_dataset` would read.

The library `datasets` chooses them, in a tree of empty files in memory. That also works from a
partial cache and on a mirror that cannot list. `load_dataset` would keep a second copy of the data.
"""

import re
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import huggingface_hub as hub  # Its parts load when first used, after a command has set variables.
import yaml

from config.errors import UserError, first_line
from config.log import log

CARD = "README.md"
CARD_OVERRIDES = ".huggingface.yaml"
# If a split has files of several formats, the commonest is read, or else the first of these.
FORMATS = ("parquet", "arrow", "jsonl?|ndjson", "csv", "tsv")
SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})[^/]*")
FOLLOWED_OPTIONS = {"data_files", "data_dir", "default", "description", "version"}


class HubDataset:
    """A repository at one revision. Its errors end with `fix`."""

    def __init__(self, repository: str, revision: str | None, fix: str) -> None:
        self._repository = repository
        self._fix = fix
        self._where: dict[str, Any] = {
            "repo_id": repository,
            "repo_type": "dataset",
            "revision": revision,
        }
        self._listing_error = ""
        self._names = self._listed()
        self._root = f"memory:///{uuid.uuid4().hex}/"
        fsspec.filesystem("memory").pipe({self._root + name: b"" for name in self._names})

    def files(self, subset: str | None, split: str) -> list[Path]:
        """Download a split's files, and return them in their order."""
        from datasets.data_files import get_data_patterns, sanitize_patterns

        with self._explaining():
            config = self._config(subset)
            # Without configs in the card, a subset is a folder.
            folder = config.get("data_dir", subset) or ""
            if listed := config.get("data_files"):
                splits = sanitize_patterns(listed)
            else:
                named = {split: [f"**/{split}[-.]*", f"**/{split}/**"]}
                splits = named | get_data_patterns(self._url(folder))
            if split not in splits:
                raise LookupError(f"it has no split {split}, only {', '.join(splits):.200}")
            names = self._matching([str(PurePosixPath(folder, one)) for one in splits[split]])
            if not config:
                self._warn_of_several_subsets(names, split)
            return self._download_all(names)

    def files_matching(self, pattern: str) -> list[Path]:
        """Download the files that a glob stands for, whatever the card says."""
        with self._explaining():
            return self._download_all(self._matching([pattern]))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The client may fail in many ways, and a card may hold anything.
            raise UserError(
                f"The hub did not supply {self._repository} ({first_line(error)})."
                f"{self._listing_error} {self._fix}"
            ) from None

    def _config(self, subset: str | None) -> dict[str, Any]:
        """Return the subset's entry among the card's `configs`, or nothing if it has none."""
        from datasets.utils.metadata import MetadataConfigs

        metadata = self._card()
        if CARD_OVERRIDES in self._names:
            metadata |= yaml.safe_load(self._download(CARD_OVERRIDES).read_bytes()) or {}
        if not (configs := MetadataConfigs.from_dataset_card_data(metadata)):
            return {}
        name = subset or configs.get_default_config_name()
        if name not in configs:
            problem = f"has no subset {subset}" if subset else "has several subsets"
            raise LookupError(
                f"it {problem}. Name one of {', '.join(configs):.300}, as in "
                f"{self._repository}:{next(iter(configs))}@train"
            )
        if options := sorted(map(str, configs[name].keys() - FOLLOWED_OPTIONS)):
            log.warning(
                f"warning: {self._repository}: Tandem does not follow its card's "
                f"{', '.join(options):.200}. For a table, see data.csv."
            )
        return {"data_dir": ""} | configs[name]

    def _card(self) -> dict[str, Any]:
        from huggingface_hub import errors

        if CARD not in self._names and not self._listing_error:
            return {}
        try:
            return hub.metadata_load(self._download(CARD)) or {}
        except errors.EntryNotFoundError:
            if CARD in self._names:
                raise
            if self._names and hub.try_to_load_from_cache(filename=CARD, **self._where) is None:
                log.warning(
                    f"warning: {self._repository}: its card is not in the cache, so its files are "
                    "chosen by their names."
                )
            return {}

    def _matching(self, patterns: list[str]) -> list[str]:
        """Return the data files that match, pattern by pattern. A plain name needs no listing."""
        names = []
        for pattern in patterns:
            names += self._glob(pattern) if re.search(r"[*?\[]", pattern) else [pattern]
        if not (names := _of_one_format(dict.fromkeys(names))):
            raise LookupError(f"no Parquet, Arrow, JSON or CSV file matches {patterns[0]}")
        # An interrupted download may have left only some numbered files in the cache.
        shards = Counter(shard.groups() for shard in map(SHARD.fullmatch, names) if shard)
        for (stem, count), found in shards.items():
            if self._listing_error and found < int(count):
                raise LookupError(f"the cache has {found} of the {int(count)} files {stem}-*")
        return names

    def _glob(self, pattern: str) -> list[str]:
        from datasets.data_files import resolve_pattern

        with suppress(FileNotFoundError):
            return [url.removeprefix(self._root) for url in resolve_pattern(self._url(pattern), "")]
        return []

    def _url(self, path: str) -> str:
        """Return a path of the tree in memory. With `::`, a card could name another file system."""
        return self._root + re.sub(":+", ":", path)

    def _listed(self) -> list[str]:
        """Return the repository's files or, if the hub does not list them, those in the cache."""
        try:
            return hub.HfApi().list_repo_files(**self._where)
        except Exception as error:
            self._listing_error = f" Its files cannot be listed: {first_line(error).rstrip('.')}."
        with suppress(Exception):
            cached = hub.snapshot_download(**self._where, local_files_only=True, allow_patterns=[])
            files = filter(Path.is_file, Path(cached).rglob("*"))
            return [file.relative_to(cached).as_posix() for file in files]
        return []

    def _download_all(self, names: list[str]) -> list[Path]:
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(self._download, names))

    def _download(self, name: str) -> Path:
        return Path(hub.hf_hub_download(filename=name, **self._where))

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


def _of_one_format(names: Collection[str]) -> list[str]:
    suffixes = (re.compile(rf"\.({kind})(\.\w+)?$", re.IGNORECASE) for kind in FORMATS)
    return max((list(filter(suffix.search, names)) for suffix in suffixes), key=len)
