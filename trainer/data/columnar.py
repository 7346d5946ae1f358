"""Stream the rows of a Parquet or Arrow file, in blocks."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.blocks import BATCH_ROWS, Block, Origin, in_blocks
from trainer.data.column_types import column_types
from trainer.data.rows import too_large

PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
"""The bytes with which each format begins. The library `datasets` writes the last."""
BUFFER_BYTES = 2**20
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parquet_blocks(file: Path, raw: IO[bytes], max_row_bytes: int) -> Iterator[Block]:
    parquet = pq.ParquetFile(raw, buffer_size=BUFFER_BYTES, pre_buffer=False)
    origin = Origin(file, _partition_columns(file), column_types(parquet.schema_arrow))
    return in_blocks(origin, _batches(parquet, file, max_row_bytes))


def arrow_blocks(file: Path, raw: IO[bytes], is_file: bool) -> Iterator[Block]:
    """Return the rows of a file in either of Arrow's formats."""
    reader = pa.ipc.open_file(raw) if is_file else pa.ipc.open_stream(raw)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    slices = (
        batch.slice(start, BATCH_ROWS)
        for batch in batches
        for start in range(0, len(batch), BATCH_ROWS)
    )
    return in_blocks(Origin(file, {}, column_types(reader.schema)), slices)


def _batches(parquet: pq.ParquetFile, file: Path, max_row_bytes: int) -> Iterator[pa.RecordBatch]:
    number = 0
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        if group.total_byte_size > max(max_row_bytes * group.num_rows, BUFFER_BYTES):
            raise too_large(
                f"{file}, one of rows {number + 1} to {number + group.num_rows},", max_row_bytes
            )
        yield from parquet.iter_batches(BATCH_ROWS, row_groups=[index], use_threads=False)
        number += group.num_rows


def _partition_columns(file: Path) -> dict[str, str | None]:
    """Return the columns that the names of a file's folders give, as in `data_source=math`."""
    folders = takewhile(lambda folder: "=" in folder.name, file.absolute().parents)
    pairs = (map(unquote, folder.name.split("=", 1)) for folder in folders)
    return {name: None if value == NULL_PARTITION else value for name, value in pairs}
