"""Hold consecutive rows of a Parquet or Arrow file as columns, and convert them for Python."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from config.errors import UserError, first_line
from trainer.data.column_types import ColumnType
from trainer.data.rows import LocatedRow, TypedRow

BATCH_ROWS = 256
# A call of Arrow costs as much as its work on hundreds of rows, so batches are joined until they
# have this size.
BLOCK_BYTES = 2**22
CONVERSION_ERRORS = (ValueError, OverflowError, pa.ArrowException)


@dataclass(frozen=True)
class Origin:
    """The file that rows have come from."""

    file: Path
    constants: dict[str, str | None]
    """The columns that every row gets in addition to its own."""
    types: dict[str, ColumnType]

    def rows(
        self, names: list[str], columns: list[list[Any]], numbers: Iterable[int]
    ) -> Iterator[LocatedRow]:
        """Yield the rows that these columns hold, each with the location that its number gives."""
        with_json = [name for name in names if self.types[name].has_json]
        for number, values in zip(numbers, zip(*columns, strict=True), strict=False):
            location = f"{self.file}, row {number}"
            row = TypedRow(self.constants | dict(zip(names, values, strict=True)), self.types)
            for name in with_json:
                try:
                    row[name] = self.types[name].decoded(row[name])
                except (ValueError, RecursionError) as error:
                    raise UserError(
                        f"{location}, column {name}: its type is JSON, and it cannot be parsed "
                        f"({first_line(error)}). Fix the value."
                    ) from None
            yield location, row


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one file, in batches that are small enough to be converted at once."""

    origin: Origin
    rows_before: int
    batches: list[pa.RecordBatch]

    def rows(self) -> Iterator[LocatedRow]:
        """Yield each row with its location."""
        first = self.rows_before + 1
        for batch in self.batches:
            names, numbers = batch.schema.names, range(first, first + len(batch))
            place = f"{self.origin.file}, one of rows {first} to {numbers.stop - 1}"
            columns = [
                _values(batch.column(index), f"{place}, column {name}")
                for index, name in enumerate(names)
            ]
            yield from self.origin.rows(names, columns, numbers)
            first = numbers.stop


def in_blocks(origin: Origin, batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    """Join all batches of a file into blocks."""
    block = Block(origin, 0, [])
    size = 0
    for batch in batches:
        block.batches.append(batch)
        size += batch.nbytes
        if size >= BLOCK_BYTES:
            yield block
            block = Block(origin, block.rows_before + sum(map(len, block.batches)), [])
            size = 0
    if block.batches:
        yield block


def readable(column: pa.Array) -> pa.Array:
    """Cast a column to types that Python has.

    A float32 goes through text, so that 2.7 does not become 2.700000047.
    """
    kind = column.type
    for floats in (pa.string(), pa.float64()):
        if (target := _with_leaves(kind, lambda leaf: _readable(leaf, floats))) != column.type:  # noqa: B023
            column = column.cast(target, safe=False)
    return column


def python_values(column: pa.Array) -> list[Any]:
    """Return the values of a column that is `readable`."""
    return column.to_pylist(maps_as_pydicts="lossy")


def _values(column: pa.Array, location: str) -> list[Any]:
    try:
        return python_values(readable(column))
    except CONVERSION_ERRORS as error:
        raise UserError(
            f"{location}: it cannot be read ({first_line(error)}). Fix the value, or drop the "
            "column."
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
        items = kind.item_field.with_type(_with_leaves(kind.item_type, change))
        return pa.map_(kind.key_field, items)
    if not pa.types.is_nested(kind):
        return change(kind)
    fields = [kind.field(index) for index in range(kind.num_fields)]
    changed = [field.with_type(_with_leaves(field.type, change)) for field in fields]
    if changed == fields:
        return kind
    return pa.struct(changed) if pa.types.is_struct(kind) else pa.large_list(changed[0])
