"""The files of an evaluation's folder, and a reader of its samples, prompt by prompt."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SAMPLES, RESULTS = "samples.jsonl", "results.json"
Sample = dict[str, Any]


def is_evaluation(folder: Path) -> bool:
    """Return whether `tandem evaluate` has written to a folder, even if it has not finished."""
    return (folder / SAMPLES).is_file()


def content_ids(identity: Any) -> Sample:
    """Return a sample's fields that recognise its prompt, and its whole row, in any file."""
    return {f"{part}_hash": f"{identity[part]:016x}" for part in ("prompt", "row")}


def sample_groups(folder: Path) -> Iterator[list[Sample]]:
    """Yield the samples of each row that the evaluation has counted."""
    return filter(_was_sampled, _groups(folder / SAMPLES))


def _groups(file: Path) -> Iterator[list[Sample]]:
    group: list[Sample] = []
    with file.open("rb") as lines:
        for sample in map(json.loads, lines):
            if group and sample["sample"] == 0:
                yield group
                group = []
            group.append(sample)
    if group:
        yield group


def _was_sampled(group: list[Sample]) -> bool:
    return all(sample.get("failure_kind") != "unsampled" for sample in group)
