"""The log of every group's step, row, scores and lengths.

It has a frame for each step and split, with three blobs, so that a reader takes only what it needs:
the groups, their episodes, and the text of the prompts that appear for the first time.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from trainer.storage import frames
from trainer.storage.run_folder import GROUP_LOG
from trainer.storage.upgrade import record_text, upgraded

GROUPS, EPISODES, PROMPTS = range(3)
COLUMNS = {
    "row": "<u4",
    "size": "<u4",
    "mean_score": "<f4",
    "data": "<u2",
    "dropped": "u1",
    "has_prompt": "?",
}
"""The arrays in the blob of the groups. `data` is an index into the header's list of that name."""
DROPPED = (None, "filter", "surplus", "stale")
ROW_BITS = 32
"""The low bits of a prompt's id hold its row, and the others say which data that is from."""
Columns = dict[str, NDArray[Any]]
Data = tuple[str, str, str]
"""A split, an environment, and the digest of its rows."""


class LoggedGroup(NamedTuple):
    """One entry of the log."""

    environment: str
    row: int
    scores: ArrayLike
    lengths: ArrayLike
    dropped: str | None = None
    prompt: str | None = None
    data: str = ""
    """A digest of the rows that `row` counts."""


class _Step(NamedTuple):
    """A frame whose header has been read."""

    frame: frames.Frame
    split: str
    groups: int
    data_ids: NDArray[np.int64]


class GroupLog:
    """The group log of a run. It can be read while the run appends to it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / GROUP_LOG
        self._unwritten = b""

    def append(self, step: int, split: str, groups: Sequence[LoggedGroup]) -> None:
        """Append a step's groups. If that raises OSError, the next call writes them too."""
        if not groups:
            return
        self._unwritten += _frame(step, split, groups)
        for group in groups:
            if group.prompt is not None:
                self._with_prompt[split, group.environment, group.data].add(group.row)
        frames.append(self.path, self._unwritten)
        self._unwritten = b""

    def has_prompt(self, split: str, group: LoggedGroup) -> bool:
        return group.row in self._with_prompt[split, group.environment, group.data]

    def table(
        self,
        split: str | None = None,
        steps: Collection[int] | None = None,
        with_episodes: bool = True,
    ) -> pa.Table:
        """Return a row for each group. `with_episodes` adds the lists of scores and lengths."""
        known: dict[Data, int] = {}
        # A run that has stopped within a validation repeats it, and the later one counts.
        found: dict[tuple[int, str], Columns] = {}
        for file, step in self._steps(known):
            if split in (None, step.split) and (steps is None or step.frame.step in steps):
                with suppress(ValueError):
                    columns = _groups(file, step)
                    if with_episodes:
                        columns |= _episodes(file, step)
                    found[step.frame.step, step.split] = columns
        return _table(found, list(known), with_episodes)

    def prompts(self, prompt_ids: Iterable[int]) -> dict[int, str]:
        """Return the text of those prompts whose text is stored."""
        wanted = set(prompt_ids)
        texts: dict[int, str] = {}
        for file, step in self._steps({}):
            if len(texts) == len(wanted):
                break
            with suppress(ValueError):
                new = _new_prompts(file, step).tolist()
                if not wanted.isdisjoint(new):
                    stored = json.loads(step.frame.blob(file, PROMPTS).to_pybytes())
                    pairs = zip(new, stored, strict=True)
                    texts |= {key: text for key, text in pairs if key in wanted}
        return texts

    @cached_property
    def _with_prompt(self) -> dict[Data, "_RowSet"]:
        """The rows whose text is stored."""
        known: dict[Data, int] = {}
        new = [np.zeros(0, np.int64)]
        for file, step in self._steps(known):
            with suppress(ValueError):
                new.append(_new_prompts(file, step))
        data_ids, rows = np.divmod(np.concatenate(new), 2**ROW_BITS)
        return defaultdict(_RowSet, {key: _RowSet(rows[data_ids == known[key]]) for key in known})

    def _steps(self, known: dict[Data, int]) -> Iterator[tuple[BinaryIO, _Step]]:
        """Yield each frame with the open file, and number its data in `known`."""
        if not self.path.is_file():
            return
        with self.path.open("rb") as file:
            for frame in frames.frames_in(file):
                try:
                    header = upgraded("groups", frame.header, self.path)
                    split, count = header["split"], header["count"]
                    ids = [known.setdefault((split, *own), len(known)) for own in header["data"]]
                except (ValueError, KeyError, TypeError):
                    continue
                yield file, _Step(frame, split, count, np.array(ids, np.int64))


class _RowSet:
    """A set of rows that takes a byte for each row of the data, of which there may be millions."""

    def __init__(self, rows: NDArray[np.int64] | None = None) -> None:
        self._flags = bytearray() if rows is None else bytearray(np.bincount(rows) > 0)

    def __contains__(self, row: int) -> bool:
        return row < len(self._flags) and bool(self._flags[row])

    def add(self, row: int) -> None:
        self._flags.extend(bytes(max(0, row + 1 - len(self._flags))))
        self._flags[row] = True


def _frame(step: int, split: str, groups: Sequence[LoggedGroup]) -> bytes:
    data = list(dict.fromkeys((group.environment, group.data) for group in groups))
    sizes = np.array([np.size(group.scores) for group in groups])
    with np.errstate(all="ignore"):  # A group may have no score, or one that is too large.
        scores = np.concatenate([group.scores for group in groups]).astype("<f4")
        starts, is_scored = sizes.cumsum() - sizes, ~np.isnan(scores)
        sums = np.add.reduceat(np.where(is_scored, scores, 0), starts, dtype=np.float64)
        means = sums / np.add.reduceat(is_scored, starts, dtype=np.int64)
    lengths = np.concatenate([group.lengths for group in groups]).astype("<i4")
    columns: dict[str, ArrayLike] = {
        "row": [group.row for group in groups],
        "size": sizes,
        "mean_score": means,
        "data": [data.index((group.environment, group.data)) for group in groups],
        "dropped": [DROPPED.index(group.dropped) for group in groups],
        "has_prompt": [group.prompt is not None for group in groups],
    }
    blobs = [
        b"".join(np.asarray(columns[name], kind).tobytes() for name, kind in COLUMNS.items()),
        scores.tobytes() + lengths.tobytes(),
        json.dumps([group.prompt for group in groups if group.prompt is not None]).encode(),
    ]
    header = record_text("groups", {"split": split, "count": len(groups), "data": data})
    return frames.encoded(step, header.encode(), blobs)


def _groups(file: BinaryIO, step: _Step) -> Columns:
    blob, offset, columns = step.frame.blob(file, GROUPS), 0, {}
    for name, kind in COLUMNS.items():
        columns[name] = np.frombuffer(blob, kind, step.groups, offset)
        offset += columns[name].nbytes
    return columns | {"data": step.data_ids[columns["data"]]}


def _episodes(file: BinaryIO, step: _Step) -> Columns:
    scores, lengths = np.frombuffer(step.frame.blob(file, EPISODES), "<i4").reshape(2, -1)
    return {"scores": scores.view("<f4"), "lengths": lengths}


def _prompt_ids(columns: Columns) -> NDArray[np.int64]:
    return columns["data"].astype(np.int64) << ROW_BITS | columns["row"]


def _new_prompts(file: BinaryIO, step: _Step) -> NDArray[np.int64]:
    """Return the ids of the prompts whose text is in this frame."""
    columns = _groups(file, step)
    return _prompt_ids(columns)[columns["has_prompt"]]


def _table(
    found: dict[tuple[int, str], Columns], data: list[Data], with_episodes: bool
) -> pa.Table:
    kinds = COLUMNS | ({"scores": "<f4", "lengths": "<i4"} if with_episodes else {})
    joined = {
        name: np.concatenate([np.zeros(0, kind), *(own[name] for own in found.values())])
        for name, kind in kinds.items()
    }
    steps = np.array([step for step, _ in found], np.int32)
    columns = {
        "step": steps.repeat([len(own["row"]) for own in found.values()]),
        "split": pa.array([split for split, _, _ in data], pa.string()).take(joined["data"]),
        "environment": pa.array([name for _, name, _ in data], pa.string()).take(joined["data"]),
        "row": joined["row"].astype(np.int64),
        "prompt_id": _prompt_ids(joined),
        "dropped": pa.array(DROPPED, pa.string()).take(joined["dropped"]),
        "mean_score": joined["mean_score"],
    }
    if with_episodes:
        offsets = pa.array(np.append(0, joined["size"].cumsum(dtype=np.int64)), pa.int32())
        for name in ("scores", "lengths"):
            columns[name] = pa.ListArray.from_arrays(offsets, joined[name])
    return pa.table(columns)
