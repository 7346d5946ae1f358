"""Name runs by what differs between them, and find those that differ only in their seed."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from config.key_patterns import matches
from tandem_internal.paths import MODEL_FOLDER
from trainer.monitoring.comparison.subject import (
    CODE,
    DATA,
    FORK_KEY,
    RESUMES,
    WEIGHTS,
    Subject,
    Traits,
    are_distinct,
    as_text,
    content_behind,
    differing,
    is_operational,
    is_seed,
    traits_of,
    without_seeds,
)

MOST_PARTS, LONGEST_VALUE, LONGEST_NAME = 3, 32, 64
VAGUE_WORDS = {"path", "name", "enable", "enabled", "type", "mode", "url", "weight", "len"}
VAGUE_FOLDER = re.compile(r"(global|best)_step_")
LABELS = ["trainer.{*_dir,*_name,resume_mode}", "global_profiler.save_path"]
Curves = dict[str, dict[str, Subject]]
"""The name of each curve, with its runs by name."""


def folder_names(folders: list[Path]) -> list[str]:
    """Return each folder's path from the nearest one that holds them all."""
    common = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(common)) for folder in folders]


def named(subjects: list[Subject]) -> dict[str, Subject]:
    """Return the subjects, each under a name of its own."""
    return dict(zip(_names(subjects, traits_of(subjects)), subjects, strict=True))


def named_curves(runs: list[Subject]) -> Curves:
    """Return one curve for each set of runs that differ only in their seed."""
    traits = traits_of(runs)
    groups = _seed_groups(runs, traits)
    if len(groups) == len(runs):
        return {name: {name: run} for name, run in zip(_names(runs, traits), runs, strict=True)}
    # A curve of one run may differ from another only in its seed, and then its folder tells.
    names = _names(
        [runs[first] for first, *_ in groups],
        [without_seeds(traits[first]) for first, *_ in groups],
    )
    curves: Curves = {}
    for name, group in zip(names if len(groups) > 1 else [""], groups, strict=True):
        own = [runs[number] for number in group]
        if len(own) == 1:
            curves[name] = {name: own[0]}
            continue
        seeds = [_seeds_in(traits[number]) for number in group]
        labels = _labels(seeds, differing(seeds))
        label = f"{name} ({len(own)} seeds)" if name else f"{len(own)} seeds"
        curves[label] = {
            f"{name} {seed}".strip(): run for seed, run in zip(labels, own, strict=True)
        }
    return curves


def _seed_groups(runs: list[Subject], traits: list[Traits]) -> list[list[int]]:
    """Return the runs' numbers in groups. A seed that was run twice is never counted twice."""
    operational = _operational(runs)

    def has_distinct_seeds(group: list[int]) -> bool:
        return are_distinct(_seeds_in(traits[number]) for number in group)

    groups = []
    for alike in _grouped(range(len(runs)), lambda number: without_seeds(traits[number])):
        parts = [alike] if has_distinct_seeds(alike) else _grouped(alike, operational.__getitem__)
        for part in parts:
            groups += [part] if has_distinct_seeds(part) else [[number] for number in part]
    return sorted(groups)


def _grouped(numbers: Iterable[int], key: Callable[[int], Any]) -> list[list[int]]:
    groups = defaultdict(list)
    for number in numbers:
        groups[as_text(key(number))].append(number)
    return list(groups.values())


def _seeds_in(traits: Traits) -> Traits:
    return {key: value for key, value in traits.items() if is_seed(key)}


def _operational(subjects: list[Subject]) -> list[Traits]:
    keys = differing([subject.settings for subject in subjects])
    keys = [key for key in keys if is_operational(key) and not matches(key, LABELS)]
    return [{key: subject.settings.get(key) for key in keys} for subject in subjects]


def _names(subjects: list[Subject], traits: list[Traits]) -> list[str]:
    folders = folder_names([subject.folder for subject in subjects])
    columns = _readable(subjects, traits)
    # Without a record of the code, a setting that cannot matter would pass for the cause.
    if not differing(columns) and all(subject.starts for subject in subjects):
        columns = _operational(subjects)
    keys = _telling_keys(columns)
    labels = _labels(columns, keys)
    if unnamed := len(differing(columns)) - len(keys):
        labels = [f"{label} (+{unnamed} more)" for label in labels]
    if not all(labels) or max(map(len, labels)) > LONGEST_NAME:
        return folders
    counts = Counter(labels)
    return [
        label if counts[label] == 1 else f"{label} [{folder}]"
        for label, folder in zip(labels, folders, strict=True)
    ]


def _readable(subjects: list[Subject], traits: list[Traits]) -> list[Traits]:
    """Return the traits with the names of files in place of digests, where those say as much."""
    if not all(subject.starts for subject in subjects):
        return [{key: own[key] for key in own if "." in key} for own in traits]
    columns = [dict(own) for own in traits]
    for column in (column for column in columns if RESUMES in column):
        column[RESUMES] = list(column[RESUMES]) or "never"
    keys = differing([subject.settings for subject in subjects])
    for trait in {CODE, DATA} & set(differing(traits)):
        for key in (key for key in keys if content_behind(key) == trait):
            files = [_file_names(subject.settings.get(key)) for subject in subjects]
            digests = [own[trait] for own in traits]
            if len(set(files)) == len(set(digests)) == len({*zip(files, digests, strict=True)}):
                for column, file in zip(columns, files, strict=True):
                    column[trait] = file
    if any(key.endswith("model.path") for key in differing(traits)):
        columns = [{key: own[key] for key in own if key != WEIGHTS} for own in columns]
    return columns


def _file_names(value: Any) -> str:
    paths = value if isinstance(value, list) else [value or "none"]
    return ",".join(dict.fromkeys(Path(path).name.partition(":")[0] for path in paths))


def _telling_keys(columns: list[Traits]) -> list[str]:
    """Return all keys that differ if they are few, and else just enough to tell the runs apart."""
    keys = sorted(differing(columns), key=lambda key: (key == RESUMES, is_seed(key)))
    if len(keys) <= MOST_PARTS:
        return keys

    def kinds(chosen: list[str]) -> int:
        return len({as_text([column.get(key) for key in chosen]) for column in columns})

    chosen: list[str] = []
    while kinds(chosen) < kinds(keys):
        chosen.append(max(keys, key=lambda key: kinds([*chosen, key])))
    return chosen


def _labels(columns: list[Traits], keys: list[str]) -> list[str]:
    parts = [
        [f"{_short_key(key, keys)}={value}" for value in _short_values(key, columns)]
        for key in keys
    ]
    return [" ".join(part[number] for part in parts) for number in range(len(columns))]


def _short_key(key: str, keys: list[str]) -> str:
    """Return the shortest end of a key that is no vague word, and that no other key shares."""
    if key == FORK_KEY:
        return "fork_of"
    words = key.split(".")
    for length in range(2 if words[-1] in VAGUE_WORDS else 1, len(words)):
        if sum(other.split(".")[-length:] == words[-length:] for other in keys) == 1:
            return ".".join(words[-length:])
    return key


def _short_values(key: str, columns: list[Traits]) -> list[str]:
    """Return a key's values as text, each path cut to the end that tells it from the others."""
    texts = [_plain(column.get(key)).removesuffix(f"/{MODEL_FOLDER}") for column in columns]
    for length in range(1, 1 + max(text.count("/") for text in texts)):
        ends = ["/".join(text.rstrip("/").split("/")[-length:]) for text in texts]
        if len(set(ends)) == len(set(texts)) and not any(map(VAGUE_FOLDER.match, ends)):
            texts = ends
            break
    return [text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..." for text in texts]


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_plain, value)) or "[]"
    return " ".join(value.split()) if isinstance(value, str) else as_text(value)
