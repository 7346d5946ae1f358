"""Stream the rows of a Parquet file as plain Python values."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from config.errors import UserError, first_line
from trainer.console.bars import Bar
from trainer.data.rows import LocatedRow, ParquetRow, too_large

BUFFER_BYTES = 2**20
BATCH_ROWS = 256
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parquet_rows(file: Path, max_row_bytes: int, show: Bar) -> Iterator[LocatedRow]:
    """Yield each row with its location, and report the fraction read to `show`."""
    number, partition = 0, _partition_columns(file)
    with pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False) as parquet:
        null_fields = frozenset(column.name for column in parquet.schema if column.logical_type.type == "UNKNOWN")
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if group.total_byte_size > max(max_row_bytes * group.num_rows, BUFFER_BYTES):
                raise too_large(f"{file}, one of rows {number + 1} to {number + group.num_rows},", max_row_bytes)
            for batch in parquet.iter_batches(BATCH_ROWS, row_groups=[index], use_threads=False):
                show(number / parquet.metadata.num_rows)
                yield from batch_rows(batch, file, number, partition, null_fields)
                number += len(batch)


def batch_rows(
    batch: pa.RecordBatch, file: Path, rows_before: int, constants: dict[str, Any], null_fields: frozenset[str]
) -> Iterator[LocatedRow]:
    """Yield each row of a record batch with its location. Every row also gets the columns in `constants`."""
    rows, names = f"{file}, one of rows {rows_before + 1} to {rows_before + len(batch)}", batch.schema.names
    columns = [_values(column, f"{rows}, column {name}") for name, column in zip(names, batch.columns, strict=True)]
    for number, values in enumerate(zip(*columns, strict=True), start=rows_before + 1):
        row = ParquetRow(constants | dict(zip(names, values, strict=True)))
        row.null_fields = null_fields
        yield f"{file}, row {number}", row


def null_fields_of(fields: Iterable[pa.Field]) -> frozenset[str]:
    """Return the names of the fields, at any depth, that hold nothing but nulls."""
    names: set[str] = set()
    for field in fields:
        names |= (
            {field.name}
            if pa.types.is_null(field.type)
            else null_fields_of(map(field.type.field, range(field.type.num_fields)))
        )
    return frozenset(names)


def _partition_columns(file: Path) -> dict[str, str | None]:
    """Return the columns that a partitioned data set keeps in the names of its folders, as in `data_source=math`."""
    folders = takewhile(lambda folder: "=" in folder.name, file.absolute().parents)
    pairs = (map(unquote, folder.name.split("=", 1)) for folder in folders)
    return {name: None if value == NULL_PARTITION else value for name, value in pairs}


def _values(column: pa.Array, location: str) -> list[Any]:
    """Return a column's values. A float32 goes through text, so that 2.7 does not become 2.700000047."""
    kind = column.type
    try:
        for floats in (pa.string(), pa.float64()):
            if (target := _with_leaves(kind, lambda leaf: _readable(leaf, floats))) != column.type:  # noqa: B023
                column = column.cast(target, safe=False)
        return column.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise UserError(
            f"{location}: it cannot be read ({first_line(error)}). Fix the value, or drop the column."
        ) from None


def _readable(leaf: pa.DataType, floats: pa.DataType) -> pa.DataType:
    """Return the type to which a value is cast. Python's times end at microseconds."""
    if pa.types.is_float32(leaf):
        return floats
    if getattr(leaf, "unit", None) != "ns":
        return leaf
    if pa.types.is_timestamp(leaf):
        return pa.timestamp("us", leaf.tz)
    return pa.duration("us") if pa.types.is_duration(leaf) else pa.time64("us")


def _with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return a nested type with `change` applied to the types of its innermost values."""
    if pa.types.is_map(kind):
        return pa.map_(kind.key_field, kind.item_field.with_type(_with_leaves(kind.item_type, change)))
    if not pa.types.is_nested(kind):
        return change(kind)
    fields = [kind.field(index) for index in range(kind.num_fields)]
    changed = [field.with_type(_with_leaves(field.type, change)) for field in fields]
    if changed == fields:
        return kind
    return pa.struct(changed) if pa.types.is_struct(kind) else pa.large_list(changed[0])
