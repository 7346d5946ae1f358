"""The batch type that all packages exchange: rows of tokens in flat arrays, never padded."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollout.branches import NOTHING, Branch, branches_of
from rollout.image_input import ImageInput

Array = NDArray[Any]
SAMPLE_BITS = 16
"""The low bits of a row's id hold its sample number, and the others hold its group id."""
IDS_PER_ENVIRONMENT = 2**32
"""Each environment of a run numbers its groups in a range of this size."""


class Finish(IntEnum):
    """The reason why the generation of a response ended."""

    STOP = 0
    LENGTH = 1
    PAUSED = 2
    """The response is unfinished, and goes on under later weights."""


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt, which all responses of one group share."""

    group_id: int
    """How many prompts the run had taken before this one. Row ids and seeds derive from it."""
    token_ids: Array
    row: int = -1
    """The prompt's index in the data set."""
    image_inputs: tuple[ImageInput, ...] = ()
    """The images. Their tokens may reach into the response only if the prompt has just one."""
    environment: str = ""
    """The name of the environment whose row it is, in a run of several."""


@dataclass(frozen=True, eq=False)
class RoutedExperts:
    """The experts that were chosen for one row, as [positions, blocks, choices].

    Only zeros mean that it is unknown.

    They are far larger than a row's other columns, so a batch refers to them and never copies them.
    """

    response: Array
    """For each of the row's tokens, the choices at the position that predicts it."""
    prompt: Array | None = None
    """The choices at all positions of the prompt but the last. A group's rows share one array."""


def row_id(group_id: int, sample: int) -> int:
    """Return the id of a row, which packs its group id and its sample number into one integer."""
    return group_id << SAMPLE_BITS | sample


def _per(unit: str, required: bool = False) -> Any:
    """Declare a column of `Batch` that has one value per `unit`, which is "row" or "token"."""
    return (
        field(metadata={"per": unit}) if required else field(default=None, metadata={"per": unit})
    )


@dataclass(frozen=True)
class Batch:
    """A table with one response in each row. A column that has not been computed is None.

    A per-token column holds the response tokens of all rows, one row after the other. Prompts are
    stored once per group.
    """

    prompts: dict[int, Prompt]
    """The prompts by group id. Rows point into this table through `groups`."""
    ids: Array = _per("row", required=True)
    lengths: Array = _per("row", required=True)
    finish: Array = _per("row", required=True)
    token_ids: Array = _per("token", required=True)
    mask: Array = _per("token", required=True)
    """True for the tokens to train on."""
    restarts: Array = _per("token")
    """True where an agent began a new context: the tokens from there on see neither the prompt nor
    earlier ones."""
    forks: Array = _per("token")
    """Where an agent went back to an earlier context, the number of tokens before this one that it
    does not follow."""
    images: Array = _per("row")
    """The `ImageInput`s that an agent has shown the model. Their `places` index the row."""
    kept_sets: Array = _per("row")
    """Each row's `KeptSets`, over which its log-probs are normalised, or None for all tokens."""
    temperatures: Array = _per("row")
    """The temperature at which each row was sampled, in a run that has several."""

    texts: Array = _per("row")
    traces: Array = _per("row")
    """The `Trace` of each agent episode, or None for a single request."""
    scores: Array = _per("row")
    baselines: Array = _per("row")
    """The score of the greedy response to the row's prompt."""
    teacher_prompts: Array = _per("row")
    """The token ids that a teacher sees in place of the prompt. They are empty where the row is not
    distilled."""
    routed_experts: Array = _per("row")
    """Each row's `RoutedExperts`, or None where they are not known."""
    sampler_log_probs: Array = _per("token")
    sampler_top_ids: Array = _per("token")
    """The engine's likeliest tokens at each position, as [tokens, k], padded with 0."""
    sampler_top_log_probs: Array = _per("token")
    """The engine's log-probs of those, padded with minus infinity."""
    weight_versions: Array = _per("token")
    """The version of the weights that sampled each token."""
    old_log_probs: Array = _per("token")
    entropy: Array = _per("token")
    ref_log_probs: Array = _per("token")
    listed_ids: Array = _per("token")
    """Further tokens to score at each position, such as a teacher's likeliest, as [tokens, k]."""
    listed_log_probs: Array = _per("token")
    teacher_log_probs: Array = _per("token")
    """A teacher's log-probs of `listed_ids`, with minus infinity for one that it does not know."""
    values: Array = _per("token")
    turn_rewards: Array = _per("token")
    """The rewards for an agent's turns, on their last tokens, or for single tokens. The row's score
    includes them."""
    rewards: Array = _per("token")
    advantages: Array = _per("token")
    returns: Array = _per("token")
    importance_weights: Array = _per("token")
    selected: Array = _per("token")
    """True for the tokens that the policy loss has chosen from their mini-batch."""
    extras: dict[str, Array] = field(default_factory=dict)
    """Further columns by name, with one value per row."""

    def __post_init__(self) -> None:
        sizes = {"row": len(self.ids), "token": int(self.lengths.sum())}
        for name, unit in COLUMNS.items():
            if (column := getattr(self, name)) is not None and len(column) != sizes[unit]:
                raise ValueError(
                    f"Column {name} has {len(column)} values for {sizes[unit]} {unit}s."
                )

    @staticmethod
    def of_rows(
        rows: Sequence[tuple[Sequence[int], Sequence[int]]],
        image_inputs: Iterable[tuple[ImageInput, ...]] = (),
    ) -> "Batch":
        """Build a batch from pairs of prompt and response.

        Equal prompts form a group, and every token is trained.
        """
        token_ids = np.concatenate(
            [np.zeros(0, np.int32), *(np.asarray(response, np.int32) for _, response in rows)]
        )
        return Batch(
            prompts={},
            ids=np.zeros(len(rows), dtype=np.int64),
            lengths=np.array([len(response) for _, response in rows], dtype=np.int64),
            finish=np.full(len(rows), Finish.STOP, dtype=np.int8),
            token_ids=token_ids,
            mask=np.ones(len(token_ids), dtype=bool),
        ).with_prompts([prompt for prompt, _ in rows], image_inputs)

    def with_prompts(
        self,
        per_row: Iterable[Sequence[int] | Array],
        image_inputs: Iterable[tuple[ImageInput, ...]] = (),
    ) -> Self:
        """Return the same responses after other prompts, with new ids.

        Equal prompts without images form a group, or several if the ids of one run out.
        """
        prompts: dict[tuple[bytes | int, int], Prompt] = {}
        seen: Counter[bytes | int] = Counter()
        ids: list[int] = []
        for tokens, images in itertools.zip_longest(per_row, image_inputs, fillvalue=()):
            prompt = Prompt(len(prompts), np.asarray(tokens, dtype=np.int32), image_inputs=images)
            key = len(ids) if images else prompt.token_ids.tobytes()
            full_groups, sample = divmod(seen[key], 2**SAMPLE_BITS)
            ids.append(row_id(prompts.setdefault((key, full_groups), prompt).group_id, sample))
            seen[key] += 1
        return self.with_columns(
            prompts=dict(enumerate(prompts.values())), ids=np.array(ids, dtype=np.int64)
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def groups(self) -> Array:
        """The group id of each row."""
        return self.ids >> SAMPLE_BITS

    @property
    def offsets(self) -> Array:
        """Where each row starts in the per-token columns, followed by the total length."""
        return np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int64)

    @property
    def prompt_lengths(self) -> Array:
        return np.array(
            [len(self.prompts[group_id].token_ids) for group_id in self.groups.tolist()],
            dtype=np.int64,
        )

    def branches(self) -> list[list[Branch]]:
        """Return each row's branches.

        A row has only one, unless its agent has rewritten its history.
        """
        if self.restarts is None:
            return [[Branch(True, NOTHING, 0, length)] for length in self.lengths.tolist()]
        forks = np.zeros(len(self.restarts), np.int8) if self.forks is None else self.forks
        return list(map(branches_of, self.split(self.restarts), self.split(forks)))

    @property
    def has_branches(self) -> bool:
        """Whether any row is more than one response to its prompt."""
        return any(column is not None and column.any() for column in (self.restarts, self.forks))

    @property
    def unshared_lengths(self) -> Array:
        """The tokens of each row if every branch were a sequence with all of its own context."""
        if not self.has_branches:
            return self.lengths + self.prompt_lengths
        contexts = [
            sum(len(branch.inherited) + prompt * branch.sees_prompt for branch in branches)
            for branches, prompt in zip(self.branches(), self.prompt_lengths.tolist(), strict=True)
        ]
        return self.lengths + np.array(contexts)

    @property
    def sampled(self) -> Array:
        """Whether the model sampled each token.

        A row whose reward has failed has lost its mask, but no log-prob.
        """
        sampled = (
            self.mask
            if self.sampler_log_probs is None
            else self.mask | (self.sampler_log_probs != 0)
        )
        if self.kept_sets is not None:  # A token that was the only choice has a log-prob of 0.
            sampled = sampled.copy()
            for row, sets in zip(self.split(sampled), self.kept_sets, strict=True):
                if sets:
                    row |= sets.stored_words > 0
        return sampled

    @property
    def response_lengths(self) -> Array:
        """The tokens of each row, without those that open a new context and count as a prompt."""
        if not self.has_branches:
            return self.lengths
        lengths = self.lengths.copy()
        rows = zip(self.branches(), self.split(self.sampled), strict=True)
        for row, (branches, sampled) in enumerate(rows):
            opened = (branch.start for branch in branches if branch.start or not branch.sees_prompt)
            lengths[row] -= sum(sampled[start:].argmax() for start in opened)
        return lengths

    @property
    def trainable(self) -> Array:
        """Whether each row has a token to train on."""
        return self.row_sums(self.mask) > 0

    def split(self, per_token: Array) -> list[Array]:
        """Split a per-token column into one view per row."""
        return [per_token[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]

    def final_responses(self) -> list[Array]:
        """Return each row's tokens from the first that was sampled in its last context."""
        rows = self.split(self.token_ids)
        if self.has_branches:
            masks = self.split(self.mask)
            for row, [*_, last] in enumerate(self.branches()):
                if len(indices := last.indices):
                    rows[row] = rows[row][indices[masks[row][indices].argmax() :]]
        return rows

    def row_sums(self, per_token: Array) -> Array:
        """Sum a per-token column over each row, in float64."""
        # This goes row by row, since `reduceat` would first copy the full column to float64.
        total: Any = (
            np.count_nonzero
            if per_token.dtype == bool
            else functools.partial(np.add.reduce, dtype=np.float64)
        )
        return np.array([total(row) for row in self.split(per_token)], dtype=np.float64)

    def trained(self, per_token: Array) -> Array:
        """Return the values of a per-token column at the tokens that are trained on."""
        return per_token if self.mask.all() else per_token[self.mask]

    def spread(self, per_row: Array) -> Array:
        """Repeat each row's value for all of that row's tokens."""
        return np.repeat(per_row, self.lengths)

    def per_token(self, extra: str) -> Array:
        """Return one of the `extras` by token.

        For each row, it holds a number or an array with one for each token.
        """
        rows = zip(self.extras[extra], self.lengths.tolist(), strict=True)
        return np.concatenate(
            [np.zeros(0), *(np.broadcast_to(value, length) for value, length in rows)]
        )

    def with_columns(self, **columns: Any) -> Self:
        return replace(self, **columns)

    def only(self, *names: str) -> Self:
        """Return the rows with only the named computed columns, to send less to a worker."""
        return self.with_columns(
            extras={}, **{name: None for name in OPTIONAL_COLUMNS if name not in names}
        )

    def without_images(self) -> Self:
        prompts = {
            group_id: replace(prompt, image_inputs=()) for group_id, prompt in self.prompts.items()
        }
        return self.with_columns(prompts=prompts, images=None)

    def sharing_prompt_experts(self) -> Self:
        """Give all rows of a group its prompt's experts, which an engine hands over only once."""
        if self.routed_experts is None:
            return self
        rows = list(zip(self.groups.tolist(), self.routed_experts, strict=True))
        known = {
            group_id: row.prompt
            for group_id, row in reversed(rows)
            if row and row.prompt is not None
        }
        shared = [
            row and RoutedExperts(row.response, known.get(group_id)) for group_id, row in rows
        ]
        return self.with_columns(routed_experts=objects(shared))

    def take(self, rows: Sequence[int] | Array) -> Self:
        """Return the rows at these positions, or those where a boolean array is true."""
        index = np.asarray(rows)
        index = np.flatnonzero(index) if index.dtype == bool else index.astype(np.int64)
        offsets = self.offsets
        spans = [
            slice(*ends)
            for ends in zip(offsets[index].tolist(), offsets[index + 1].tolist(), strict=True)
        ]
        columns = {
            name: column[index]
            if unit == "row"
            else np.concatenate([column[:0], *(column[span] for span in spans)])
            for name, unit in COLUMNS.items()
            if (column := getattr(self, name)) is not None
        }
        prompts = {group_id: self.prompts[group_id] for group_id in self.groups[index].tolist()}
        extras = {name: column[index] for name, column in self.extras.items()}
        return self.with_columns(prompts=prompts, extras=extras, **columns)

    def cut(self, bounds: Sequence[int] | Array) -> Iterator[Self]:
        """Yield the rows between each two consecutive `bounds`, as views of these columns."""
        offsets, groups = self.offsets.tolist(), self.groups.tolist()
        columns = {name: column for name in COLUMNS if (column := getattr(self, name)) is not None}
        for start, end in itertools.pairwise(bounds):
            spans = {"row": slice(start, end), "token": slice(offsets[start], offsets[end])}
            yield type(self)(
                {group_id: self.prompts[group_id] for group_id in groups[start:end]},
                extras={name: column[start:end] for name, column in self.extras.items()},
                **{name: column[spans[COLUMNS[name]]] for name, column in columns.items()},
            )

    def where(self, wanted: Array) -> Self:
        """Return the rows where `wanted` is true.

        Unlike `take`, it makes no copy if that is all of them.
        """
        return self if wanted.all() else self.take(wanted)

    def keep_tokens(self, wanted: Array) -> Self:
        """Return all rows with only these tokens. No branch may start after one that goes."""
        columns = {
            name: column[wanted]
            for name, unit in COLUMNS.items()
            if unit == "token" and (column := getattr(self, name)) is not None
        }
        return self.with_columns(lengths=self.row_sums(wanted).astype(np.int64), **columns)

    def join(self, other: "Batch", *names: str) -> Self:
        """Return this batch with the named columns of `other`, whose rows are matched by id."""
        position_by_id = {row: position for position, row in enumerate(other.ids.tolist())}
        matched = other.only(*names).take([position_by_id[row] for row in self.ids.tolist()])
        return self.with_columns(**{name: getattr(matched, name) for name in names})

    def _filled(self, name: str) -> Array:
        """Return a column. If it is absent and in `IF_ABSENT`, return what it stands for."""
        if getattr(self, name) is None and name in IF_ABSENT:
            if COLUMNS[name] == "row":
                return objects([IF_ABSENT[name]] * len(self))
            return np.full(len(self.mask), IF_ABSENT[name])
        return getattr(self, name)

    def _with_top_width(self, width: int) -> Self:
        """Pad the engine's likeliest tokens, of which a run may ask for more when it resumes."""
        ids, log_probs = self.sampler_top_ids, self.sampler_top_log_probs
        if ids is None:
            ids = np.zeros((len(self.mask), 0), np.int32)
            log_probs = ids.astype(np.float32)
        padding = (0, 0), (0, width - ids.shape[1])
        return self.with_columns(
            sampler_top_ids=np.pad(ids, padding),
            sampler_top_log_probs=np.pad(log_probs, padding, constant_values=-np.inf),
        )

    @staticmethod
    def concat(batches: Iterable["Batch"]) -> "Batch":
        """Concatenate the rows of batches.

        An extra column that one batch lacks is None in that batch's rows.
        """
        parts = list(batches)
        # An empty batch may lack any column, so it does not count.
        parts = [part for part in parts if len(part)] or parts[:1]
        if tops := [part.sampler_top_ids for part in parts if part.sampler_top_ids is not None]:
            width = max(ids.shape[1] for ids in tops)
            parts = [part._with_top_width(width) for part in parts]
        names = [name for name in COLUMNS if getattr(parts[0], name) is not None]
        names += [name for name in IF_ABSENT for part in parts if getattr(part, name) is not None]
        columns = {
            name: np.concatenate([part._filled(name) for part in parts]) for name in {*names}
        }
        extras = {
            name: np.concatenate(
                [part.extras.get(name, np.full(len(part), None)) for part in parts]
            )
            for name in dict.fromkeys(name for part in parts for name in part.extras)
        }
        prompts = {group_id: prompt for part in parts for group_id, prompt in part.prompts.items()}
        return Batch(prompts, extras=extras, **columns)


def shared_length(rows: Sequence[Sequence[int] | Array]) -> int:
    """Return the length of the prefix that all rows have in common."""
    shortest = min(map(len, rows))
    starts = np.array([row[:shortest] for row in rows])
    # The appended difference ends the prefix where the shortest row ends.
    return int(np.append((starts != starts[0]).any(axis=0), True).argmax())


def inputs_of(outputs: Iterable[str]) -> list[str]:
    """Return the columns without which a model cannot give these outputs."""
    inputs = {"listed_log_probs": "listed_ids", "log_probs_at_sampler_top": "sampler_top_ids"}
    return [inputs[output] for output in outputs if output in inputs]


def objects(values: Sequence[Any]) -> Array:
    """Return a column of Python objects, even if they are lists that NumPy would unpack."""
    return np.fromiter(values, dtype=object, count=len(values))


def as_numbers(column: Array) -> Array:
    """Return a column of objects as floats, with NaN for each value that is not a number."""
    return np.array(
        [value if isinstance(value, int | float) else np.nan for value in column], dtype=np.float64
    )


COLUMNS = {column.name: column.metadata["per"] for column in fields(Batch) if column.metadata}
"""The unit of each column of `Batch`, which is "row" or "token"."""
IF_ABSENT = {
    "restarts": np.False_,
    "forks": np.int32(0),
    "turn_rewards": np.float32(0),
    "routed_experts": None,
    "kept_sets": None,
    "traces": None,
    "images": (),
}
"""The columns that a batch may lack, each with the one value that it would then hold."""
CONTEXT_COLUMNS = ("restarts", "forks", "images", "kept_sets", "temperatures")
"""The columns without which a model cannot run a row as it was sampled."""
OPTIONAL_COLUMNS = [
    column.name
    for column in fields(Batch)
    if column.default is None and column.name not in CONTEXT_COLUMNS
]
