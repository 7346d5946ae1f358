"""Lay out the rows of a micro-batch so that a prefix of several contexts is computed once."""

import bisect
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollout.batch import Array, Batch, Prompt, shared_length
from rollout.branches import NOTHING, Branch
from rollout.image_input import ImageInput, token_keys

# Sharing part of a segment splits it for linear attention, which a few tokens do not pay for.
FEWEST_SHARED_TOKENS = 16


@dataclass
class _Path:
    """The inputs of one context, from its first token on.

    The images' `places` are indices in it.
    """

    token_ids: Array
    images: list[ImageInput]
    is_one_of_several: bool = False
    """Whether its row has other branches. The plan counts what those share once, however little it
    is."""
    indices: Array = field(default_factory=lambda: NOTHING)
    """Where its tokens lie in the packed sequence."""
    segment_ends: list[int] = field(default_factory=lambda: [0])
    """The lengths of those of its prefixes that end with a segment."""

    def __post_init__(self) -> None:
        self.keys = token_keys(self.token_ids, self.images)


class Segment(NamedTuple):
    """Consecutive tokens of the packed sequence, which end one context."""

    token_ids: Array
    keys: Array
    """The indices in the packed sequence of the whole context, which ends with these tokens."""
    images: list[ImageInput]
    """The images of the whole context, whose `places` are indices in it."""


class PrefixTree:
    """The segments of a packed sequence, and the position that predicts each token of a row."""

    def __init__(self, batch: Batch) -> None:
        self.segments: list[Segment] = []
        self.length = 0
        prompts: dict[int, _Path] = {}
        branches: list[tuple[Branch, _Path]] = []
        shown = [()] * len(batch) if batch.images is None else batch.images
        rows = zip(
            batch.groups.tolist(),
            batch.split(batch.token_ids),
            batch.branches(),
            shown,
            strict=True,
        )
        for group_id, token_ids, own_branches, images in rows:
            prompt = batch.prompts[group_id]
            if group_id not in prompts and any(branch.sees_prompt for branch in own_branches):
                length = len(prompt.token_ids)
                inside = [image for image in prompt.image_inputs if image.places[-1] < length]
                prompts[group_id] = _Path(prompt.token_ids, inside)
            for branch in own_branches:
                inputs = _inputs_of(branch, prompt, token_ids, images)
                branches.append((branch, _Path(*inputs, is_one_of_several=len(own_branches) > 1)))
        paths = [*prompts.values(), *(path for _, path in branches)]
        paths.sort(key=lambda path: path.keys.tobytes())
        # In sorted order, no earlier path shares more with a path than the one just before it does.
        for previous, path in itertools.pairwise([_Path(NOTHING, []), *paths]):
            self._add(path, previous)
        self.prompt_indices = {group_id: path.indices for group_id, path in prompts.items()}
        self.branch_count = len(branches)
        self.predictors = np.concatenate([_predictors(branch, path) for branch, path in branches])

    @property
    def images(self) -> list[ImageInput]:
        """Each image once, in order, with its `places` as indices in the packed sequence."""
        return [
            image.at(segment.keys[image.places])
            for segment in self.segments
            for image in segment.images
            if image.places[0] >= len(segment.keys) - len(segment.token_ids)
        ]

    def _add(self, path: _Path, previous: _Path) -> None:
        shared = shared_length([path.keys, previous.keys])
        ends = previous.segment_ends[: bisect.bisect_right(previous.segment_ends, shared)]
        if shared - ends[-1] < FEWEST_SHARED_TOKENS and not path.is_one_of_several:
            shared = ends[-1]
        own = path.token_ids[shared:]
        path.indices = np.append(previous.indices[:shared], self.length + np.arange(len(own)))
        path.segment_ends = sorted({*ends, shared, len(path.token_ids)})
        self.length += len(own)
        if len(own):
            self.segments.append(Segment(own, path.indices, path.images))


def _inputs_of(
    branch: Branch, prompt: Prompt, row: Array, images: tuple[ImageInput, ...]
) -> tuple[Array, list[ImageInput]]:
    """Return a branch's inputs. Its last token predicts nothing, so it is not among them."""
    start = prompt.token_ids if branch.sees_prompt else row[:0]
    indices = branch.indices[:-1]
    seen = [image for image in images if image.places[0] in indices]
    own = [image.at(len(start) + np.searchsorted(indices, image.places)) for image in seen]
    in_prompt = prompt.image_inputs if branch.sees_prompt else ()
    return np.concatenate([start, row[indices]]), [*in_prompt, *own]


def _predictors(branch: Branch, path: _Path) -> Array:
    """Return the index that predicts each of a branch's own tokens.

    A context's first is never trained, and gets 0.
    """
    inherited = len(path.indices) + 1 - (branch.end - branch.start)
    return np.concatenate([[0], path.indices])[inherited:]
