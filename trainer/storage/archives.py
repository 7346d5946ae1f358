"""What the NumPy archives share. None holds a pickle, so it is safe to load one from others."""

import functools
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import first_line
from config.log import log
from rollout.batch import SAMPLE_BITS, Array, Batch, RoutedExperts, objects
from rollout.kept_sets import KeptSets

READ_ERRORS = (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile)
"""What reading a damaged archive may raise."""


def write_optional(file: Path, arrays: dict[str, Any]) -> None:
    """Write an archive without which a checkpoint still resumes, so a failure only warns."""
    try:
        file.unlink(missing_ok=True)  # An attempt that was rewound may have left one.
        if arrays:
            file.parent.mkdir(parents=True, exist_ok=True)
            np.savez(file, **arrays)
    except OSError as error:
        log.warning("warning: %s could not be written: %s", file, error)
        with suppress(OSError):
            file.unlink()


@contextmanager
def warning_if_damaged(file: Path, consequence: str) -> Iterator[None]:
    """Leave the block with a warning if it cannot read such an archive."""
    try:
        yield
    except READ_ERRORS as error:
        log.warning(f"warning: {file} cannot be read ({first_line(error)}), so {consequence}.")


def row_arrays(batch: Batch, columns: Iterable[str] = ()) -> dict[str, Array]:
    """Return the numeric ones of these columns, the choices of experts and the kept sets."""
    arrays = {
        name: column
        for name in columns
        if (column := getattr(batch, name)) is not None and column.dtype != object
    }
    for index, row_id in enumerate(batch.ids.tolist()):
        if batch.routed_experts is not None and (experts := batch.routed_experts[index]):
            arrays[f"routed_experts/{row_id}"] = experts.response
            if experts.prompt is not None:
                arrays.setdefault(f"prompt_experts/{row_id >> SAMPLE_BITS}", experts.prompt)
        if batch.kept_sets is not None and (sets := batch.kept_sets[index]):
            arrays[f"kept_words/{row_id}"] = sets.words
            arrays[f"kept_spans/{row_id}"] = sets.spans
    return arrays


def with_row_arrays(batch: Batch, archive: Any) -> Batch:
    """Return the batch with the choices of experts and the kept sets that `row_arrays` stored."""
    names = set(archive)
    # The rows of a group share their prompt's array, so it is read once.
    read = functools.cache(lambda name: archive[name] if name in names else None)
    experts: list[RoutedExperts | None] = [None] * len(batch)
    sets: list[KeptSets | None] = [None] * len(batch)
    for index, row_id in enumerate(batch.ids.tolist()):
        if (response := read(f"routed_experts/{row_id}")) is not None:
            prompt = read(f"prompt_experts/{row_id >> SAMPLE_BITS}")
            experts[index] = RoutedExperts(response, prompt)
        if (words := read(f"kept_words/{row_id}")) is not None:
            sets[index] = KeptSets(words, archive[f"kept_spans/{row_id}"])
    columns: dict[str, list[Any]] = {"routed_experts": experts, "kept_sets": sets}
    return batch.with_columns(**{name: objects(own) for name, own in columns.items() if any(own)})
