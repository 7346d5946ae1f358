"""One of the runs or evaluations that are compared, and the traits that decide its results."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from config.key_kinds import COPIED_KEYS, OPERATIONAL
from config.key_patterns import matches
from config.schema import SETTINGS
from config.schema.environments import split_key
from config.show import stored_settings
from trainer.storage.provenance import TANDEM, Provenance, read_provenance

FOLDER_KEY = "trainer.default_local_dir"
FORK_KEY = "trainer.resume_from_path"
SEED_KEYS = ("trainer.seed", "data.seed")
DATA_KEYS = {"data.train_files": "training", "data.val_files": "validation"}
# A finished run lets these change, but they may lead to other weights or to another scorer.
POINTERS = [FORK_KEY, "*model.path", "*.url", "*.workspace.mounts", "*.timeout_s"]
BOOKKEEPING = ["trainer.{test_freq,val_before_train,best_metric*}"]
CODE, DATA, WEIGHTS, COMMIT, RESUMES = "code", "data", "weights", "Tandem", "changed_at"
Traits = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """A run or an evaluation."""

    folder: Path
    settings: dict[str, Any]
    starts: list[Provenance]
    """What it has started and resumed with. Earlier releases did not record that."""
    first_step: int = 0
    """The step at which it has left another run."""

    @staticmethod
    def of(
        folder: Path, settings: dict[str, Any], first_step: int = 0, last_step: int = 0
    ) -> "Subject":
        """Read a folder's record of its starts, without a resume that has taken no step."""
        recorded = read_provenance(folder)
        starts = [one for one in recorded if one.step <= first_step or one.step < last_step]
        if starts and len(starts) < len(recorded):  # The folder's settings are that resume's too.
            settings = stored_settings(starts[-1].config)
        # Only a fork's first checkpoint is another run's. Any later one is its own.
        first = stored_settings(starts[0].config) if starts and first_step else settings
        origin = first.get(FORK_KEY) if first_step else None
        return Subject(folder, settings | {FORK_KEY: origin}, starts, first_step)

    @property
    def latest(self) -> Provenance | None:
        return self.starts[-1] if self.starts else None

    def at_start(self, number: int) -> "Subject":
        """Return it as it was at one of its starts."""
        start = self.starts[number]
        settings = stored_settings(start.config) | {FORK_KEY: self.settings[FORK_KEY]}
        return replace(self, settings=settings, starts=[start])

    def digests_behind(self, key: str) -> list[str]:
        """Return the digests of the recorded code or data that a setting names."""
        start, (environment, own_key) = self.starts[-1], split_key(key)
        if split := DATA_KEYS.get(own_key):
            prefix = f"{split} of {environment}" if environment else split
            return [one.files_digest for name, one in start.data.items() if name.startswith(prefix)]
        return [file.digest for role, file in start.code.items() if role.startswith(key)]

    @cached_property
    def contents(self) -> Traits:
        """A short digest of its code, its data and so on, or nothing if they were not recorded."""
        if not (start := self.latest):
            return {}
        tandem = start.commits.get(TANDEM)
        return {
            CODE: digest_of({name: file.digest for name, file in start.code.items()}),
            DATA: digest_of({name: rows.files_digest for name, rows in start.data.items()}),
            WEIGHTS: digest_of(start.weights),
            COMMIT: tandem.id[:7] if tandem else start.packages.get("tandem"),
        }

    @cached_property
    def resumes(self) -> dict[int, str]:
        """A digest of what it has left behind at each step at which it has changed."""
        if len(self.starts) < 2:
            return {}
        stages = [self.at_start(number) for number in range(len(self.starts))]
        traits = [without_seeds(own) for own in traits_of(stages)]
        return {
            start.step: digest_of({key: before[key] for key in differing([before, after])})
            for start, (before, after) in zip(self.starts[1:], pairwise(traits), strict=True)
            if before != after
        }


def is_operational(key: str) -> bool:
    """Return whether a setting only says where and how to compute, to save and to log."""
    key = split_key(key)[1]
    is_pointer = matches(key, POINTERS) and ".requests." not in key
    return matches(key, [*OPERATIONAL, *BOOKKEEPING]) and not is_pointer


def content_behind(key: str) -> str | None:
    """Return the trait that a setting's files are part of, if it names any."""
    key = split_key(key)[1]
    return CODE if key in COPIED_KEYS else DATA if key in DATA_KEYS else None


def differing(columns: list[dict[str, Any]]) -> list[str]:
    """Return the keys whose values are not all the same, but none that merely follows another."""
    keys = dict.fromkeys(key for column in columns for key in column if key != FOLDER_KEY)
    return [
        key
        for key in keys
        if any(column.get(key) != columns[0].get(key) for column in columns)
        and not _follows(key, columns)
    ]


def _follows(key: str, columns: list[dict[str, Any]]) -> bool:
    leader = SETTINGS[key].follows if key in SETTINGS else None
    return bool(leader) and all(column.get(key) == column.get(leader or "") for column in columns)


def traits_of(subjects: list[Subject]) -> list[Traits]:
    """Return for each subject all that sets it apart and can change its results.

    If all have recorded their files, the contents count and the paths do not.
    """
    are_recorded = all(subject.starts for subject in subjects)
    columns = [
        (_without_paths(subject.settings) if are_recorded else subject.settings)
        | subject.contents
        | {RESUMES: subject.resumes}
        for subject in subjects
    ]
    keys = [key for key in differing(columns) if not is_operational(key)]
    return [{key: column.get(key) for key in keys} for column in columns]


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    functions = {
        key: [entry.rpartition(":")[2] for entry in entries or ()]
        for key, entries in settings.items()
        if split_key(key)[1] == "reward.functions"
    }
    return {key: value for key, value in settings.items() if not content_behind(key)} | functions


def is_seed(key: str) -> bool:
    return split_key(key)[1] in SEED_KEYS


def without_seeds(traits: Traits) -> Traits:
    return {key: value for key, value in traits.items() if not is_seed(key)}


def digest_of(value: Any) -> str:
    return hashlib.blake2b(as_text(value).encode(errors="replace"), digest_size=3).hexdigest()


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def are_distinct(values: Iterable[Any]) -> bool:
    texts = list(map(as_text, values))
    return len(set(texts)) == len(texts)
