"""Recognise a row by its content, wherever it stands in its file."""

import json
from collections import defaultdict
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from rollout.batch import Array
from trainer.data.examples import Example

IDENTITY = np.dtype([("prompt", "<u8"), ("row", "<u8")])
"""A hash of what a row asks, and a hash of all of it. The first outlasts a corrected label or a new
index."""


def identity_of(example: Example) -> bytes:
    """Return an example's `IDENTITY`."""
    texts = [message["content"] for message in example.messages if message["role"] != "assistant"]
    asked = "\0".join(texts).encode(errors="replace")
    for image in example.images:
        source = image.source
        asked += source if isinstance(source, bytes) else source.name.encode()
    rest = [example.messages, example.data_source, example.ground_truth, example.extra_info]
    if example.preference:
        rest.append(example.preference)
    return identities_of([asked], [as_json(rest).encode()])


def identities_of(prompts: Iterable[bytes], contents: Iterable[bytes]) -> bytes:
    """Return the `IDENTITY` of each row, from what it asks and from the JSON of all of it."""
    empty, digests = blake2b(digest_size=8), []
    for prompt, content in zip(prompts, contents, strict=True):
        digest = empty.copy()
        digest.update(prompt)
        digests.append(digest.digest())
        digest.update(content)
        digests.append(digest.digest())
    return b"".join(digests)


def as_json(value: object) -> str:
    """Return the text of a value that is hashed.

    Checkpoints hold the hashes, so it must never change.
    """
    return json.dumps(value, skipkeys=True, default=_without_address)


def _without_address(value: object) -> str:
    return str(value).partition(" at 0x")[0]


def locate(wanted: Array, identities: Array, distinct: bool) -> list[int | None]:
    """Return the index of each wanted row, or None if it is gone.

    With `distinct`, no index is given twice.

    A row that was edited is still found if no other row has its prompt.
    """
    by_row, by_prompt = defaultdict(list), defaultdict(list)
    for index in np.flatnonzero(np.isin(identities["prompt"], wanted["prompt"])).tolist():
        prompt, row = identities[index].tolist()
        by_row[row].append(index)
        by_prompt[prompt].append(index)
    found: list[int | None] = []
    for prompt, row in wanted.tolist():
        if same := by_row[row]:
            found.append(same.pop() if distinct else same[0])
        else:
            found.append(by_prompt[prompt][0] if len(by_prompt[prompt]) == 1 else None)
    return found
