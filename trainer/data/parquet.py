"""Stream the rows of a Parquet file."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.console.bars import Bar
from trainer.data.blocks import BATCH_ROWS, Block, Origin, in_blocks
from trainer.data.column_types import column_types
from trainer.data.rows import too_large

BUFFER_BYTES = 2**20
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parquet_blocks(file: Path, max_row_bytes: int, show: Bar) -> Iterator[Block]:
    """Yield the rows in blocks, and report the fraction read to `show`."""
    with pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False) as parquet:
        origin = Origin(file, _partition_columns(file), column_types(parquet.schema_arrow))
        for block in in_blocks(origin, _batches(parquet, file, max_row_bytes)):
            show(block.rows_before / parquet.metadata.num_rows)
            yield block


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
    """Return the columns that a partitioned data set keeps in the names of its folders, as in
    `data_source=math`."""
    folders = takewhile(lambda folder: "=" in folder.name, file.absolute().parents)
    pairs = (map(unquote, folder.name.split("=", 1)) for folder in folders)
    return {name: None if value == NULL_PARTITION else value for name, value in pairs}
