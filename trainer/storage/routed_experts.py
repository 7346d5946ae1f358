"""Store the rows' choices of experts as arrays of a NumPy archive, with those of a prompt once."""

import functools
from typing import Any

from rollout.batch import Array, Batch, RoutedExperts, objects


def routed_expert_arrays(batch: Batch) -> dict[str, Array]:
    """Return the arrays by their names in the archive."""
    if batch.routed_experts is None:
        return {}
    arrays = {}
    for row_id, group_id, row in zip(batch.ids, batch.groups, batch.routed_experts, strict=True):
        if row:
            arrays[f"routed_experts/{row_id}"] = row.response
        if row and row.prompt is not None:
            arrays.setdefault(f"prompt_experts/{group_id}", row.prompt)
    return arrays


def with_stored_experts(batch: Batch, archive: Any) -> Batch:
    """Return the batch with the choices that the archive has for its rows."""
    names = set(archive)
    read: Any = functools.cache(lambda name: archive[name] if name in names else None)
    rows = [
        RoutedExperts(read(name), read(f"prompt_experts/{group_id}")) if name in names else None
        for name, group_id in zip(
            (f"routed_experts/{row_id}" for row_id in batch.ids), batch.groups, strict=True
        )
    ]
    return batch.with_columns(routed_experts=objects(rows)) if any(rows) else batch
