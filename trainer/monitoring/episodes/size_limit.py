"""Limit the size of one step's sample, so that the kept steps can cover the whole run."""

import errno
import json
import zlib
from collections import Counter

import numpy as np

from trainer.monitoring.episodes.fields import Record
from trainer.storage.sample_files import FASTEST_COMPRESSION, MOST_BYTES

FEWEST_STEPS = 12
"""Beside the first and the latest four, this leaves room for a step in each quarter of the run."""


def within_limit(records: list[Record], split: str) -> list[Record]:
    """Return the records if they fit, else without their tokens, and else fewer of each group.

    Raise OSError if not even one fits.
    """
    most_bytes = MOST_BYTES[split] // FEWEST_STEPS
    if sum(map(_stored_size, records)) <= most_bytes:
        return records
    records = [record | {"segments": []} for record in records]
    order = _most_wanted_first(records)
    totals = np.cumsum([_stored_size(records[index]) for index in order]).tolist()
    count = len(records)
    while (total := totals[count - 1]) > most_bytes:
        if count == 1:
            raise OSError(errno.EFBIG, f"one episode takes over {most_bytes:,} bytes")
        # The count follows from the mean size, since filling the room would favour short episodes.
        count = max(1, count * most_bytes // total)
    return [records[index] for index in sorted(order[:count])]


def _stored_size(record: Record) -> int:
    return len(zlib.compress(json.dumps(record).encode(), FASTEST_COMPRESSION))


def _most_wanted_first(records: list[Record]) -> list[int]:
    """Return the records' indices, with one episode of each group, then a second, and so on."""
    shuffled = np.random.default_rng(0).permutation(len(records)).tolist()
    seen: Counter[tuple[str, int]] = Counter()
    turns = {}
    for index in sorted(shuffled, key=lambda index: -_notability(records[index])):
        group = records[index].get("environment", ""), records[index]["group"]
        turns[index] = seen[group]
        seen[group] += 1
    return sorted(shuffled, key=turns.__getitem__)


def _notability(record: Record) -> float:
    """Return how well an episode shows why its group was kept."""
    reasons = record["kept"]
    if "random" in reasons:  # Shares are read from these groups, so their episodes stay random.
        return 0
    if "failure" in reasons and record.get("failure_kind"):
        return np.inf
    if record["reward"] is None:
        return -np.inf
    return record["reward"] if "best" in reasons else -record["reward"]
