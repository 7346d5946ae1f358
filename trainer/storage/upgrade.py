"""The versions of the stored formats, and the one function that brings a record up to date.

Every record passes through `upgraded` as it is read, and loses its version there, so no other code
can depend on one. What an earlier format did not know stays empty.

To raise a version, add a step to `STEPS` and a fixture to tests/formats.
"""

import base64
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError
from trainer.storage.older_samples import as_episodes

Record = dict[str, Any]
GOLDEN_RATIO = (5**0.5 - 1) / 2
POSITIONS_AT_ONCE = 2**20


def _with_weight_version(checkpoint: Record) -> Record:
    """Add a version of the weights that is at least the step, and newer than any paused token."""
    progress = {"backlog": {}} | checkpoint["progress"]
    newest = 0
    if responses := progress["backlog"].get("responses"):
        archive = np.load(io.BytesIO(base64.b64decode(responses)))
        newest = int(archive["weight_versions"].max(initial=0))
    progress.setdefault("weight_version", max(progress["step"], newest + 1))
    return checkpoint | {"progress": progress}


def _with_mixture_draws(checkpoint: Record) -> Record:
    """Count the rows that each data set of a mixture has given. The golden ratio chose the sets."""
    if not (weights := checkpoint["config"]["data"].get("train_weights")):
        return checkpoint
    drawn = checkpoint["progress"]["prompts_drawn"]
    bounds = np.cumsum(weights)[:-1] / sum(weights)
    draws = np.zeros(len(weights), dtype=int)
    for first in range(0, drawn, POSITIONS_AT_ONCE):
        multiples = np.arange(first + 1, min(first + POSITIONS_AT_ONCE, drawn) + 1) * GOLDEN_RATIO
        draws += np.bincount(np.searchsorted(bounds, multiples % 1), minlength=len(draws))
    return checkpoint | {"progress": {"mixture_draws": draws.tolist()} | checkpoint["progress"]}


def _with_algorithm_state(record: Record) -> Record:
    """Move the KL coefficient, which was all that an algorithm could keep, into its state."""
    coefficient = record.pop("kl_coefficient", None)
    state = {} if coefficient is None else {"kl_coefficient": coefficient}
    return record | {"algorithm_state": state}


def _adding(**empty: Any) -> Callable[[Record], Record]:
    """Return a step that adds these fields. A field whose class gives it a default needs none."""
    return lambda record: empty | record


STEPS: dict[str, list[Callable[[Record], Record]]] = {
    "checkpoint": [
        _with_weight_version,  # Format 2 also adds the digests of the inputs, and the paused rows.
        _adding(),  # Format 3 gives the buffer's tokens a file of their own.
        _with_mixture_draws,  # Format 4 also marks dithered weights.
        lambda record: record | {"progress": _with_algorithm_state(record["progress"])},
        _adding(),  # Format 6 adds what fp16 needs, and the places of several environments.
        _adding(),  # Format 7 adds the engine's likeliest tokens to the buffer.
    ],
    "episodes": [
        _adding(images=[]),  # Format 2 also adds branches, turn rewards and choices of experts.
        _adding(),  # Format 3 adds the kept sets.
        _with_algorithm_state,
        _adding(),  # Format 5 adds each row's temperature, in a run that has several.
        _adding(),  # Format 6 adds the engine's likeliest tokens, for score centering.
    ],
    "samples": [
        _adding(),  # Format 2 adds an agent's branches.
        _adding(),  # Format 3 adds an agent's requests.
        as_episodes,
    ],
    "groups": [],
    "run": [_adding(course={})],
    "evaluation": [
        _adding(),  # Format 2 adds each sample's messages, its row and any failure.
        _adding(),  # Format 3 adds the hashes by which a sample's prompt is recognised.
    ],
    "provenance": [],
    "warnings": [],
    "never_solved": [],
    "owner": [],
    "served_checkpoint": [],
    "policy": [],
}
"""For each kind of record, the steps that lead from format 1 to today's."""


def current_format(kind: str) -> int:
    return len(STEPS[kind]) + 1


def record_text(kind: str, record: Record, indent: int | None = None) -> str:
    """Return a record as JSON, with today's version."""
    return json.dumps({"format": current_format(kind)} | record, indent=indent)


def read_record(kind: str, file: Path) -> Record:
    """Return the record in a JSON file, in today's format."""
    return upgraded(kind, file.read_bytes(), file)


def upgraded(kind: str, text: bytes, file: Path) -> Record:
    """Return the record that `file` has stored as JSON, in today's format.

    Raise `UserError` if it is newer, and ValueError, KeyError or TypeError if it is damaged.
    """
    record = json.loads(text)
    version = record["format"]
    if version > current_format(kind):
        raise UserError(f"{file} has format {version}, from a newer Tandem. Upgrade to open it.")
    del record["format"]
    for step in STEPS[kind][version - 1 :]:
        record = step(record)
    return record
