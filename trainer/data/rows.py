"""Read the columns of a row, and report what is wrong with one."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from config.errors import UserError, suggestion
from trainer.data.column_types import ColumnType

Row = dict[str, Any]
LocatedRow = tuple[str, Any]
"""A pair of a row's location for messages, such as "train.jsonl, row 3", and the row itself."""
SURROGATE = re.compile("[\ud800-\udfff]")
LONGEST_LITERAL = 2**20
# Copying or pickling a value that is nested much deeper exhausts Python's stack.
DEEPEST_STORED = 200


class BadRowError(ValueError):
    """A problem in one column of a row. The caller adds the file and the row number."""

    def __init__(self, column: str, problem: str) -> None:
        super().__init__(f"column {column}: {problem}")


class TypedRow(dict[str, Any]):
    """A row of a Parquet or Arrow file, with the types to which its values have been fitted."""

    def __init__(self, columns: Row, types: dict[str, ColumnType]) -> None:
        super().__init__(columns)
        self.types = types


class WrittenFloat(float):
    """A number of a JSON file that Python would write in another way, such as 1.10."""

    text: str

    @staticmethod
    def parse(text: str) -> float:
        if repr(plain := float(text)) == text:
            return plain
        number = WrittenFloat(text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)  # Stored rows, and so the user's functions, get a plain one.


def structured(value: Any, column: str) -> Any:
    """Return a value that may be stored as a struct or as JSON text, or None if it is missing."""
    if isinstance(value, str):
        return parse_stored(value, column) if value.strip() else None
    return value if value == value else None  # pandas fills gaps with NaN.


def depth_exceeds(value: Any, limit: int) -> bool:
    """Return whether dicts and lists are nested more than `limit` levels deep in `value`."""
    level = [value]
    for _ in range(limit):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, dict | list)
        ]
        if not level:
            return False
    return True


def column_with_bad_text(row: dict[str, Any]) -> str | None:
    """Return the first column whose name or value is not valid Unicode, if there is one."""
    for name, value in row.items():
        if SURROGATE.search(json.dumps([name, value], ensure_ascii=False, default=lambda _: "")):
            return name
    return None


def column_of(row: Row, column: str, key: str) -> Any:
    """Return the value of a column.

    If it is missing, the error points to the config `key` that names it.
    """
    if column not in row:
        names = [str(name) for name in row]
        raise BadRowError(
            column,
            f"it is missing.{suggestion(column, names)} The row has {', '.join(names):.200}; see "
            f"{key}.",
        )
    return row[column]


def parse_stored(text: str, column: str) -> Any:
    """Parse text that holds JSON or a Python literal."""
    too_deep = BadRowError(
        column, f"it holds JSON that is nested more than {DEEPEST_STORED} deep. Flatten it."
    )
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        if len(text) <= LONGEST_LITERAL:
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return ast.literal_eval(text.strip())
        raise BadRowError(column, f"it holds text that is not valid JSON: {text!r:.60}.") from None
    if depth_exceeds([value], DEEPEST_STORED + 1):
        raise too_deep
    return value


def place(file: Path, row: int, line: int) -> str:
    """Return the location of a row in a text file, with its line if that has another number."""
    return f"{file}, row {row}" if line == row else f"{file}, row {row} (line {line})"


def too_large(location: str, limit: int) -> UserError:
    """Return the error for a row that exceeds `data.max_row_bytes`."""
    return UserError(
        f"{location} is larger than the {limit:,} bytes of data.max_row_bytes. Remove it, or raise "
        "that."
    )


def too_deep(location: str) -> UserError:
    """Return the error for a row that exceeds `data.max_row_depth`."""
    return UserError(
        f"{location} is nested deeper than data.max_row_depth allows. Flatten it, or raise that."
    )
