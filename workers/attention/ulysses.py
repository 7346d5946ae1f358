"""Sequence parallelism: each rank holds a slice of the line, and for attention a share of the heads on all of it."""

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
from workers.batching.packing import Packed


def own_slice(packed: Packed, group: Any) -> Packed:
    """The line is padded to a multiple of the ranks. A trained token belongs to the rank that predicts it."""
    ranks, length = dist.get_world_size(group), packed.input_ids.shape[1]
    size = math.ceil(length / ranks)
    start = size * dist.get_rank(group)

    def cut(line: Tensor) -> Tensor:
        return pad(line, (0, size * ranks - length))[..., start : start + size]

    is_own = (start <= packed.predictors) & (packed.predictors < start + size)
    own_targets = to_device(is_own.nonzero()[0], packed.targets.device)
    segments = copy.copy(packed.segments)
    segments.group = group
    return replace(
        packed,
        input_ids=cut(packed.input_ids),
        position_ids=cut(packed.position_ids),
        segments=segments,
        predictors=packed.predictors[is_own] - start,
        targets=packed.targets[own_targets],
        image_inputs=[
            replace(image_input, places=image_input.places - start)
            for image_input in packed.image_inputs
            if image_input.places[0] < start + size and image_input.places[-1] >= start
        ],
        own_targets=own_targets,
        line_targets=len(is_own),
    )


def joined(own: Tensor, packed: Packed) -> Tensor:
    """From a value for each of this rank's targets, one for each of the line's, the same on all ranks."""
    if packed.own_targets is None:
        return own
    spread = own.new_zeros(packed.line_targets, *own.shape[1:]).index_copy(0, packed.own_targets, own)
    return _Sum.apply(spread, packed.segments.group)


def across_ranks(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, length: int, group: Any
) -> Tensor:
    """All as [tokens, heads, size]. `length` is the whole line's, without its padding."""
    ranks, (tokens, heads, _) = dist.get_world_size(group), query.shape
    if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:
        key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)

    def whole_line(own: Tensor) -> Tensor:
        by_rank = own.unflatten(1, (ranks, -1)).transpose(0, 1)
        return _Exchange.apply(by_rank, group).flatten(0, 1)[:length]

    output = pad(attend(*map(whole_line, (query, key, value))), (0, 0, 0, 0, 0, tokens * ranks - length))
    return _Exchange.apply(output.unflatten(0, (ranks, tokens)), group).transpose(0, 1).reshape(tokens, heads, -1)


class _Exchange(torch.autograd.Function):
    """Part i goes to rank i. That is its own inverse."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, parts = group, parts.contiguous()
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grads[0], ctx.group), None


class _Sum(torch.autograd.Function):
    """Every rank computes the same loss from the sum, and follows its gradient into its own terms only."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, group: Any) -> Tensor:
        dist.all_reduce(total := terms.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None
