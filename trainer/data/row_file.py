"""Keep rows in a temporary file, from which any one of them can be read quickly."""

import bisect
import itertools
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from rollout.batch import Array
from trainer.data.blocks import Origin, python_values
from trainer.data.rows import LocatedRow

# To read one row is to read its whole record. Smaller records would take longer to write.
RECORD_BYTES = 2**16


class RowFile:
    """A sequence of rows on disk.

    A record holds one pickle, or the columns of several rows in Arrow's format.

    It is a copy, so a run does not notice if its data files are changed or deleted.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (It has no name, so garbage collection deletes it.)
        self._offsets, self._rows_before = array("q", [0]), array("q", [0])
        self._layouts: dict[int, tuple[Origin, pa.Schema]] = {}
        """What is needed to read each record that holds columns."""

    def add_pickle(self, stored: bytes) -> int:
        """Add one row, and return its index."""
        self._write(stored, 1)
        return self._rows_before[-2]

    def add_columns(self, origin: Origin, columns: pa.RecordBatch, numbers: Array) -> Array:
        """Add the rows that have these numbers in their file, and return their indices."""
        batch = columns.append_column("number", pa.array(numbers))
        first, layout = self._rows_before[-1], (origin, batch.schema)
        record_rows = max(1, RECORD_BYTES * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), record_rows):
            record = batch.slice(start, record_rows)
            self._layouts[len(self._offsets) - 1] = layout
            self._write(record.serialize(), len(record))
        return np.arange(first, first + len(batch), dtype=np.int64)

    def flush(self) -> None:
        self._file.flush()

    def take(self, indices: Iterable[int]) -> Iterator[bytes | LocatedRow]:
        """Yield these rows.

        Those that follow each other and come from one block are converted together.
        """
        places = ((bisect.bisect_right(self._rows_before, index) - 1, index) for index in indices)
        for layout, run in itertools.groupby(places, lambda place: self._layouts.get(place[0])):
            if not layout:
                yield from (self._read(record) for record, _ in run)
                continue
            origin, schema = layout
            rows = []
            for record, within in itertools.groupby(run, lambda place: place[0]):
                batch = pa.ipc.read_record_batch(pa.py_buffer(self._read(record)), schema)
                rows += [batch.slice(index - self._rows_before[record], 1) for _, index in within]
            *columns, numbers = map(python_values, pa.concat_batches(rows).columns)
            yield from origin.rows(schema.names[:-1], columns, numbers)

    def _read(self, record: int) -> bytes:
        start, end = self._offsets[record], self._offsets[record + 1]
        return os.pread(self._file.fileno(), end - start, start)

    def _write(self, record: bytes | pa.Buffer, rows: int) -> None:
        self._file.write(record)
        self._offsets.append(self._offsets[-1] + len(record))
        self._rows_before.append(self._rows_before[-1] + rows)
