"""Read the episodes that a run or an evaluation has stored, even while it is writing."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from config.secrets import KnownSecrets
from tandem_internal.paths import by_step
from trainer.monitoring.episodes.fields import (
    FROM_REWARDS,
    LISTS,
    OUTCOME,
    OWN_FIELDS,
    PLACE_IN_RUN,
    Record,
)
from trainer.storage.run_folder import RECORD
from trainer.storage.sample_files import read_sample, sample_files
from trainer.storage.shared_outputs import Owner, find_dump_folder
from trainer.storage.upgrade import read_record

EVALUATION = "samples.jsonl"
DUMP_KEYS = {"train": "rollout_data_dir", "validation": "validation_data_dir"}


class StoredEpisodes:
    """The episodes in a folder. An evaluation's are those of a validation at step 0."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self, split: str = "train", with_dumps: bool = False) -> list[int]:
        """Return the steps that have episodes, without reading any."""
        return sorted({*sample_files(self.folder, split), *self.whole_steps(split, with_dumps)})

    def read(self, step: int, split: str = "train", with_dumps: bool = False) -> list[Record]:
        """Return a step's episodes, each with every field. A damaged or deleted file has none."""
        sample = self._sample(step, split)
        if not (file := self.whole_steps(split, with_dumps).get(step)):
            return [_complete(record, step, split) for record in sample]
        reasons = {_group_of(record): record["kept"] for record in sample}
        records = list(map(_from_dump, _lines(file)))
        sizes = Counter(map(_group_of, records))
        seen: Counter[tuple[str, int | None]] = Counter()
        for record in records:
            group = _group_of(record)
            notable = [reason for reason in reasons.get(group, ()) if reason != "random"]
            record["kept"] = ["random", *notable]
            record.setdefault("group_size", sizes[group])
            record.setdefault("sample", seen[group])
            seen[group] += 1
        return [_complete(record, step, split) for record in records]

    def whole_steps(self, split: str, with_dumps: bool = True) -> dict[int, Path]:
        """Return the files that hold all episodes of a step."""
        if split == "validation" and (self.folder / EVALUATION).is_file():
            return {0: self.folder / EVALUATION}
        folder = self.dump_folder(split) if with_dumps else None
        return by_step(folder, "", ".jsonl") if folder else {}

    def dump_settings(self) -> dict[str, str]:
        """Return the folder that the run's settings name for the dumps of each split."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            trainer = read_record("run", self.folder / RECORD)["config"]["trainer"]
            return {split: trainer[key] for split, key in DUMP_KEYS.items() if trainer.get(key)}
        return {}

    def dump_folder(self, split: str) -> Path | None:
        """Return the folder with this very run's dumps, if it has one that can be found."""
        names = self.dump_settings()
        if split not in names:
            return None
        run = Owner(read_record("run", self.folder / RECORD)["run_id"], self.folder)
        named = Path(names[split]).expanduser()
        is_shared = split == "validation" and named == Path(names.get("train", "?")).expanduser()
        if is_shared and (outer := self.dump_folder("train")):
            return find_dump_folder(outer / "validation", run)
        # A relative path began at the run's working directory, which is likely one of these.
        bases = Path.cwd(), *self.folder.resolve().parents
        return next(filter(None, (find_dump_folder(base / named, run) for base in bases)), None)

    def _sample(self, step: int, split: str) -> list[Record]:
        with suppress(OSError, EOFError, ValueError, KeyError, TypeError):
            return [_without_secrets(record) for record in read_sample(self.folder, step, split)]
        return []


def _lines(file: Path) -> Iterator[Record]:
    with suppress(OSError), file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # A running evaluation may have written half a line.
                if isinstance(record := json.loads(line), dict):
                    yield record


def _from_dump(record: Record) -> Record:
    """Return a line of a dump as today's record. An earlier release knew fewer fields."""
    if "segments" in record:
        return record
    is_evaluation = "right" in record and "was_cut" in record
    known: Iterable[str] = ("tokens", "was_cut", "sample") if is_evaluation else ()
    for name in {*OUTCOME, *PLACE_IN_RUN}.difference(known, ["reward"]) & record.keys():
        record[f"reward/{name}"] = record.pop(name)
    if not isinstance(record.get("reward"), int | float):
        record["reward"] = record.get("score")
    return _without_secrets(record)


def _without_secrets(record: Record) -> Record:
    """Hide the secrets of an earlier release's record, which may not have done so."""
    return record if "segments" in record else KnownSecrets().hide(record)


def _group_of(record: Record) -> tuple[str, int | None]:
    return record.get("environment", ""), record.get("group")


def _complete(record: Record, step: int, split: str) -> Record:
    """Return a record with every field, and with the rewards' own gathered under `fields`."""
    episode = {name: record.pop(name, None) for name in (*sorted(OWN_FIELDS), *FROM_REWARDS)}
    episode |= {name: episode[name] or [] for name in LISTS}
    fields = {name.removeprefix("reward/"): value for name, value in record.items()}
    fields.pop("judge_cost", None)
    if fields.get("feedback") == fields.get("judge_reason"):
        fields.pop("feedback", None)
    environment = episode["environment"] or ""
    return episode | {"step": step, "split": split, "environment": environment, "fields": fields}
