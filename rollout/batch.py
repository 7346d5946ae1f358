"""The one batch type: rows of tokens in flat arrays with offsets, never padded."""

import dataclasses
import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
SAMPLE_BITS = 16


class Finish(IntEnum):
    STOP = 0
    LENGTH = 1
    PAUSED = 2
    """To be continued in a later rollout."""


@dataclass(frozen=True, eq=False)
class ImageInput:
    """An image, resized and cut up for its model, and not yet normalised."""

    pixels: Array
    """Bytes, as [pieces, colours, ...]: the pieces are patches if there is a `grid`, and else square tiles."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    digest: str
    grid: tuple[int, int, int] | None = None
    """Frames that a patch stands for, and rows and columns of patches."""
    merge: int = 1
    """A token stands for a square of patches with this side."""
    places: Array = field(default_factory=lambda: np.arange(0))
    """Of its tokens in the row."""


@dataclass(frozen=True)
class Prompt:
    group_id: int
    """How many prompts were drawn before this one. Ids and seeds derive from it."""
    token_ids: Array
    row: int = -1
    """Its place in the data set."""
    image_inputs: tuple[ImageInput, ...] = ()
    """They may reach into the response only if the prompt has just one."""


def row_id(group_id: int, sample: int) -> int:
    return group_id << SAMPLE_BITS | sample


def _per(unit: str, required: bool = False) -> Any:
    return field(metadata={"per": unit}) if required else field(default=None, metadata={"per": unit})


@dataclass(frozen=True)
class Batch:
    """Each row is one response. A column that has not been computed is None."""

    prompts: dict[int, Prompt]
    """By draw. Rows point into this table through `groups`."""
    ids: Array = _per("row", required=True)
    lengths: Array = _per("row", required=True)
    finish: Array = _per("row", required=True)
    token_ids: Array = _per("token", required=True)
    mask: Array = _per("token", required=True)
    """True for the tokens to train."""
    restarts: Array = _per("token")
    """True where an agent began a new context: the tokens from there on see neither the prompt nor earlier ones."""

    texts: Array = _per("row")
    traces: Array = _per("row")
    """What an agent did."""
    scores: Array = _per("row")
    baselines: Array = _per("row")
    teacher_prompts: Array = _per("row")
    """Token ids that a teacher sees in place of the prompt. Empty where it has nothing to teach."""
    sampler_log_probs: Array = _per("token")
    weight_versions: Array = _per("token")
    old_log_probs: Array = _per("token")
    entropy: Array = _per("token")
    ref_log_probs: Array = _per("token")
    values: Array = _per("token")
    rewards: Array = _per("token")
    advantages: Array = _per("token")
    returns: Array = _per("token")
    importance_weights: Array = _per("token")
    extras: dict[str, Array] = field(default_factory=dict)
    """Further columns by name, one value per row."""

    def __post_init__(self) -> None:
        sizes = {"row": len(self.ids), "token": int(self.lengths.sum())}
        for name, unit in COLUMNS.items():
            if (column := getattr(self, name)) is not None and len(column) != sizes[unit]:
                raise ValueError(f"Column {name} has {len(column)} values for {sizes[unit]} {unit}s.")

    @staticmethod
    def of_rows(
        rows: Sequence[tuple[Sequence[int], Sequence[int]]], image_inputs: Iterable[tuple[ImageInput, ...]] = ()
    ) -> "Batch":
        """From pairs of prompt and response. Equal prompts form a group, and every response token is trained."""
        token_ids = np.concatenate([np.zeros(0, np.int32), *(np.asarray(response, np.int32) for _, response in rows)])
        return Batch(
            prompts={},
            ids=np.zeros(len(rows), dtype=np.int64),
            lengths=np.array([len(response) for _, response in rows], dtype=np.int64),
            finish=np.full(len(rows), Finish.STOP, dtype=np.int8),
            token_ids=token_ids,
            mask=np.ones(len(token_ids), dtype=bool),
        ).with_prompts([prompt for prompt, _ in rows], image_inputs)

    def with_prompts(
        self, per_row: Iterable[Sequence[int] | Array], image_inputs: Iterable[tuple[ImageInput, ...]] = ()
    ) -> Self:
        """The same responses behind other prompts, with new ids. Equal prompts without pictures form a group."""
        prompts: dict[bytes | int, Prompt] = {}
        samples: Counter[int] = Counter()
        ids: list[int] = []
        for tokens, own in itertools.zip_longest(per_row, image_inputs, fillvalue=()):
            prompt = Prompt(len(prompts), np.asarray(tokens, dtype=np.int32), image_inputs=own)
            group_id = prompts.setdefault(len(ids) if own else prompt.token_ids.tobytes(), prompt).group_id
            ids.append(row_id(group_id, samples[group_id]))
            samples[group_id] += 1
        return self.with_columns(prompts=dict(enumerate(prompts.values())), ids=np.array(ids, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def groups(self) -> Array:
        """Per row, the draw of its prompt."""
        return self.ids >> SAMPLE_BITS

    @property
    def offsets(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int64)

    @property
    def prompt_lengths(self) -> Array:
        return np.array([len(self.prompts[group_id].token_ids) for group_id in self.groups.tolist()], dtype=np.int64)

    @property
    def trainable(self) -> Array:
        """Per row, whether it has a token to train."""
        return self.row_sums(self.mask) > 0

    def split(self, per_token: Array) -> list[Array]:
        """One view per row."""
        return [per_token[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]

    def final_responses(self) -> list[Array]:
        """Per row, its tokens from the first one that was sampled in its last context."""
        rows = self.split(self.token_ids)
        for row, restarts in enumerate([] if self.restarts is None else self.split(self.restarts)):
            for start in np.flatnonzero(restarts)[-1:]:
                rows[row] = rows[row][start + self.mask[self.offsets[row] + start :].argmax() :]
        return rows

    def row_sums(self, per_token: Array) -> Array:
        """Row by row, since `reduceat` would first copy the whole column to float64."""
        total: Any = np.count_nonzero if per_token.dtype == bool else functools.partial(np.add.reduce, dtype=np.float64)
        return np.array([total(row) for row in self.split(per_token)], dtype=np.float64)

    def trained(self, per_token: Array) -> Array:
        return per_token if self.mask.all() else per_token[self.mask]

    def spread(self, per_row: Array) -> Array:
        return np.repeat(per_row, self.lengths)

    def with_columns(self, **columns: Any) -> Self:
        return dataclasses.replace(self, **columns)

    def only(self, *names: str) -> Self:
        """The rows and their tokens with just these computed columns: what is worth sending to a worker."""
        return self.with_columns(extras={}, **{name: None for name in OPTIONAL_COLUMNS if name not in names})

    def without_images(self) -> Self:
        return self.with_columns(
            prompts={group_id: Prompt(group_id, p.token_ids, p.row) for group_id, p in self.prompts.items()}
        )

    def take(self, rows: Sequence[int] | Array) -> Self:
        """The rows at these positions, or those where a boolean array is true."""
        index = np.asarray(rows)
        index = np.flatnonzero(index) if index.dtype == bool else index.astype(np.int64)
        offsets = self.offsets
        spans = [slice(*ends) for ends in zip(offsets[index].tolist(), offsets[index + 1].tolist(), strict=True)]
        columns = {
            name: column[index] if unit == "row" else np.concatenate([column[:0], *(column[span] for span in spans)])
            for name, unit in COLUMNS.items()
            if (column := getattr(self, name)) is not None
        }
        prompts = {group_id: self.prompts[group_id] for group_id in self.groups[index].tolist()}
        return self.with_columns(prompts=prompts, extras={k: v[index] for k, v in self.extras.items()}, **columns)

    def where(self, wanted: Array) -> Self:
        """`take` for a boolean array, without a copy if it takes all."""
        return self if wanted.all() else self.take(wanted)

    def with_ids(self, ids: Array) -> Self:
        """The rows with these ids, in that order."""
        position = {row: index for index, row in enumerate(self.ids.tolist())}
        return self.take([position[row] for row in ids.tolist()])

    def join(self, other: "Batch", *names: str) -> Self:
        """With the named columns of `other`, matched by id."""
        matched = other.only(*names).with_ids(self.ids)
        return self.with_columns(**{name: getattr(matched, name) for name in names})

    @staticmethod
    def concat(batches: Iterable["Batch"]) -> "Batch":
        """An extra column that a batch lacks is None in its rows."""
        parts = list(batches)
        parts = [part for part in parts if len(part)] or parts[:1]
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in COLUMNS
            if getattr(parts[0], name) is not None
        }
        extras = {
            name: np.concatenate([part.extras.get(name, np.full(len(part), None)) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.extras)
        }
        return Batch(
            {group_id: prompt for part in parts for group_id, prompt in part.prompts.items()}, extras=extras, **columns
        )


def shared_length(rows: Sequence[Sequence[int]]) -> int:
    """Of the start that all rows have in common."""
    return len(os.path.commonprefix(rows))  # type: ignore[arg-type]  # noqa: RUF071  (These are no paths.)


def objects(values: Sequence[Any]) -> Array:
    """A column of Python objects, even where they are lists that NumPy would unpack."""
    return np.fromiter(values, dtype=object, count=len(values))


COLUMNS = {column.name: column.metadata["per"] for column in dataclasses.fields(Batch) if column.metadata}
OPTIONAL_COLUMNS = [
    column.name for column in dataclasses.fields(Batch) if column.default is None and column.name != "restarts"
]
