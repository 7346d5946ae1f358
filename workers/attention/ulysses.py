"""Sequence parallelism as in DeepSpeed-Ulysses.

Each rank holds a slice of the packed sequence. For attention, an all-to-all gives it the full
sequence for some of the heads, and a second one swaps back.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from rollout.transfer import to_device
from workers.batching.packing import PackedSequence, Segments
from workers.runtime.all_to_all import AllToAll


def local_slice(packed: PackedSequence, group: Any) -> PackedSequence:
    """Return this rank's slice of a packed sequence, after padding it to equal slices.

    A trained token belongs to the rank that holds the position that predicts it.
    """
    ranks, length = dist.get_world_size(group), packed.input_ids.shape[1]
    size = math.ceil(length / ranks)
    start = size * dist.get_rank(group)

    def local_part(sequence: Tensor) -> Tensor:
        return pad(sequence, (0, size * ranks - length))[..., start : start + size]

    is_local = (start <= packed.predictors) & (packed.predictors < start + size)
    local_targets = to_device(is_local.nonzero()[0], packed.targets.device)

    def at_local_targets(per_target: Tensor | None) -> Tensor | None:
        return None if per_target is None else per_target[local_targets]

    segments = copy.copy(packed.segments)
    segments.group = group
    if (choices := packed.routed_experts) is not None:
        choices = local_part(choices.movedim(0, -1)).movedim(-1, 0)
    return replace(
        packed,
        input_ids=local_part(packed.input_ids),
        position_ids=local_part(packed.position_ids),
        segments=segments,
        predictors=packed.predictors[is_local] - start,
        targets=packed.targets[local_targets],
        image_inputs=[
            replace(image_input, places=image_input.places - start)
            for image_input in packed.image_inputs
            if image_input.places[0] < start + size and image_input.places[-1] >= start
        ],
        routed_experts=choices,
        kept_sets=packed.kept_sets and packed.kept_sets.take(is_local),
        listed_ids=at_local_targets(packed.listed_ids),
        sampler_top_ids=at_local_targets(packed.sampler_top_ids),
        temperatures=at_local_targets(packed.temperatures),
        local_targets=local_targets,
        total_targets=len(is_local),
    )


def gather_targets(local: Tensor, packed: PackedSequence) -> Tensor:
    """Turn a value for each of this rank's targets into one for each target, on all ranks."""
    if packed.local_targets is None:
        return local
    scattered = local.new_zeros(packed.total_targets, *local.shape[1:])
    scattered = scattered.index_copy(0, packed.local_targets, local)
    # Autograd need not see the sum: every rank computes the same loss, and backpropagates only into
    # its own summand.
    dist.all_reduce(scattered.detach(), group=packed.segments.group)
    return scattered


def gather_positions(local: Tensor, packed: PackedSequence) -> Tensor:
    """Turn a row for each of this rank's positions into one for each of the padded sequence.

    It has no gradient.
    """
    if (group := packed.segments.group) is None:
        return local
    as_bytes = local.contiguous().view(torch.uint8)  # NCCL has no type of two bytes for integers.
    parts = [torch.empty_like(as_bytes) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, as_bytes, group=group)
    return torch.cat(parts).view(local.dtype)


def on_full_sequence(
    function: Callable[..., Tensor], segments: Segments, *inputs: Tensor
) -> Tensor:
    """Run a function that mixes tokens, but not heads, on tensors of [local tokens, heads, ...].

    Without sequence parallelism, it is just called.
    """
    group, length = segments.group, sum(segments.query_lengths)
    if group is None:
        return function(*inputs)
    ranks, tokens = dist.get_world_size(group), len(inputs[0])

    def full_sequence(local: Tensor) -> Tensor:
        by_rank = local.unflatten(1, (ranks, -1)).transpose(0, 1)
        return AllToAll.apply(by_rank, None, None, group).flatten(0, 1)[:length]

    output = function(*map(full_sequence, inputs))
    output = pad(output, (0, 0) * (output.ndim - 1) + (0, tokens * ranks - length))
    by_rank = output.unflatten(0, (ranks, tokens))
    return AllToAll.apply(by_rank, None, None, group).transpose(0, 1).flatten(1, 2)


def local_heads(per_head: Tensor | None, segments: Segments) -> Any:
    """Return the part of a weight for the heads that `on_full_sequence` gives this rank."""
    if per_head is None or segments.group is None:
        return per_head
    return per_head.chunk(dist.get_world_size(segments.group))[dist.get_rank(segments.group)]
