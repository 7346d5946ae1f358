"""Move the choices of experts between a micro-batch's rows and its packed sequence."""

import numpy as np

from rollout.batch import Array, Batch, RoutedExperts, objects
from workers.batching.prefix_tree import PrefixTree


def choices_by_position(batch: Batch, tree: PrefixTree) -> Array | None:
    """Return the rows' choices as [positions, blocks, choices], or None if no row has any.

    A position without any has zeros.

    A position that several rows share is computed once, so it takes the choices of the last of
    them.
    """
    if batch.routed_experts is None or not any(batch.routed_experts):
        return None
    first = next(filter(None, batch.routed_experts))
    choices = np.zeros((tree.length, *first.response.shape[1:]), first.response.dtype)
    for group_id, predictors, row in zip(
        batch.groups, batch.split(tree.predictors), batch.routed_experts, strict=True
    ):
        if row and row.prompt is not None and group_id in tree.prompt_indices:
            choices[tree.prompt_indices[group_id][:-1]] = row.prompt
        if row:
            is_known = row.response.any(axis=(1, 2))
            choices[predictors[is_known]] = row.response[is_known]
    return choices


def with_choices(batch: Batch, by_position: Array) -> Batch:
    """Return the micro-batch with the choices that a forward pass made at its positions."""
    if not len(batch):
        return batch
    tree = PrefixTree(batch)
    prompts = {
        group_id: by_position[indices[:-1]] for group_id, indices in tree.prompt_indices.items()
    }
    responses = by_position[tree.predictors]
    if batch.restarts is not None:  # No position predicts the first token of a context.
        responses[batch.restarts] = 0
    rows = zip(batch.split(responses), batch.groups.tolist(), strict=True)
    return batch.with_columns(
        routed_experts=objects([RoutedExperts(own, prompts.get(group)) for own, group in rows])
    )
