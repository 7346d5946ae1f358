"""Store the rows' kept sets as arrays of a NumPy archive."""

from typing import Any

from rollout.batch import Array, Batch, objects
from rollout.kept_sets import KeptSets

PARTS = ("words", "spans")


def kept_set_arrays(batch: Batch) -> dict[str, Array]:
    """Return the arrays by their names in the archive."""
    rows = () if batch.kept_sets is None else zip(batch.ids.tolist(), batch.kept_sets, strict=True)
    return {
        _name(part, row_id): getattr(sets, part) for row_id, sets in rows if sets for part in PARTS
    }


def with_stored_kept_sets(batch: Batch, archive: Any) -> Batch:
    """Return the batch with the sets that the archive has for its rows."""
    stored = set(archive)
    rows = [
        KeptSets(*(archive[_name(part, row_id)] for part in PARTS))
        if _name("words", row_id) in stored
        else None
        for row_id in batch.ids.tolist()
    ]
    return batch.with_columns(kept_sets=objects(rows)) if any(rows) else batch


def _name(part: str, row_id: int) -> str:
    return f"kept_{part}/{row_id}"
