"""Pack a micro-batch into one sequence without padding, in which a shared prefix appears once."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.batch import Array, Batch
from rollout.image_input import ImageInput
from rollout.kept_sets import KeptSets
from rollout.models.vision import positions
from rollout.transfer import to_device
from workers.batching.kept_sets import trained_sets
from workers.batching.prefix_tree import PrefixTree
from workers.batching.routed_experts import choices_by_position


class Segments:
    """The attention pattern of a packed sequence: the queries and the keys of each segment.

    A prompt attends to itself. A response or a branch attends to its context too, so it has more
    keys than queries.
    """

    def __init__(
        self,
        query_lengths: list[int],
        keys: list[Array],
        device: torch.device,
        image_spans: Sequence[range] = (),
    ) -> None:
        self.device, self.keys = device, keys
        self.image_spans = image_spans
        """The indices in the packed sequence of each image's tokens."""
        self.group: Any = None
        """The process group over which the sequence is split, or None without sequence
        parallelism."""
        self.query_lengths = query_lengths
        self.key_lengths = [len(indices) for indices in keys]
        self.key_index = to_device(np.concatenate(keys), device)
        """The indices in the packed sequence of each segment's keys, one segment after the
        other."""
        self.query_offsets = to_device(np.cumsum([0, *query_lengths]), device, torch.int32)
        self.key_offsets = to_device(np.cumsum([0, *self.key_lengths]), device, torch.int32)

    @functools.cached_property
    def shared_contexts(self) -> list[tuple[slice, Tensor]]:
        """The tokens of each run of segments that follow one context, and that context's keys."""
        found, end = [], 0
        pairs = zip(self.query_lengths, self.keys, strict=True)
        for context, run in itertools.groupby(pairs, lambda pair: pair[1][: -pair[0]].tolist()):
            start, end = end, end + sum(length for length, _ in run)
            if context:
                found.append((slice(start, end), torch.tensor(context, device=self.device)))
        return found


@dataclass(frozen=True)
class PackedSequence:
    """A micro-batch as one sequence, with the indices that map its outputs back to the rows."""

    input_ids: Tensor
    position_ids: Tensor
    segments: Segments
    predictors: Array
    """For each trained token in row order, this holds the index in the sequence whose output
    predicts it."""
    targets: Tensor
    """The ids of the trained tokens, in row order."""
    trained: Tensor
    """The indices of the trained tokens among all `response_tokens`, in row order."""
    response_tokens: int
    """The number of response tokens in the micro-batch, trained or not."""
    image_inputs: list[ImageInput]
    """The images, whose `places` are indices in the packed sequence."""
    routed_experts: Tensor | None = None
    """The choices of experts to replay, as [positions, blocks, choices]."""
    kept_sets: KeptSets | None = None
    """The tokens that each of the `targets` was sampled from, if any was restricted."""
    listed_ids: Tensor | None = None
    """Further tokens whose log-probs are wanted at each of the `targets`, as [targets, k]."""
    sampler_top_ids: Tensor | None = None
    """The engine's likeliest tokens at each of the `targets`, as [targets, k]."""
    temperatures: Tensor | None = None
    """The temperature at which each of the `targets` was sampled, if they may differ."""
    local_targets: Tensor | None = None
    """Under sequence parallelism, the indices of this rank's `targets` among those of the full
    sequence."""
    total_targets: int = 0
    """Under sequence parallelism, the number of targets in the full sequence."""

    def unpack(self, per_target: Tensor) -> Tensor:
        """Turn a value per trained token into one per response token, with zero if untrained."""
        per_token = per_target.new_zeros(self.response_tokens, *per_target.shape[1:])
        return per_token.index_copy(0, self.trained, per_target)

    def at_predictors(self, per_position: Tensor) -> Tensor:
        """Select the rows that predict trained tokens, from a tensor with one for each position."""
        return per_position.index_select(0, to_device(self.predictors, per_position.device))


def pack(batch: Batch, device: torch.device) -> PackedSequence:
    """Pack a micro-batch into one sequence on the device.

    A single row with one branch comes out as its context followed by its response, which any
    attention can run.
    """
    tree = PrefixTree(batch)
    segments, image_inputs = tree.segments, tree.images

    def tensor(values: Array) -> Tensor:
        return to_device(values, device, torch.int64)

    def at_targets(ids: Array | None) -> Tensor | None:
        return None if ids is None else tensor(ids[batch.mask])

    axes = np.concatenate(
        [positions(len(one.keys), one.images)[:, -len(one.token_ids) :] for one in segments], axis=1
    )
    spans = [range(image.places[0], image.places[-1] + 1) for image in image_inputs]
    uses_mrope = any(image.grid for image in image_inputs)
    choices = choices_by_position(batch, tree)
    temperatures = None
    if batch.temperatures is not None:
        temperatures = to_device(
            batch.spread(batch.temperatures)[batch.mask], device, torch.float32
        )
    return PackedSequence(
        input_ids=tensor(np.concatenate([one.token_ids for one in segments]))[None],
        position_ids=tensor(axes[:, None] if uses_mrope else axes[:1]),
        segments=Segments(
            [len(one.token_ids) for one in segments], [one.keys for one in segments], device, spans
        ),
        predictors=tree.predictors[batch.mask],
        targets=tensor(batch.token_ids[batch.mask]),
        trained=tensor(np.flatnonzero(batch.mask)),
        response_tokens=len(batch.mask),
        image_inputs=image_inputs,
        routed_experts=None if choices is None else to_device(choices, device),
        kept_sets=trained_sets(batch),
        temperatures=temperatures,
        listed_ids=at_targets(batch.listed_ids),
        sampler_top_ids=at_targets(batch.sampler_top_ids),
    )
