"""Stream the rows of a data file in any format, and read JSON and JSON Lines."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from config.errors import UserError, first_line
from config.schema import DataConfig
from rollout.environments.workspaces.harbor import TASK_FILE
from trainer.console.bars import Bar, no_bar
from trainer.data.blocks import BATCH_ROWS, Block
from trainer.data.columnar import ARROW_FILE, ARROW_STREAM, PARQUET, arrow_blocks, parquet_blocks
from trainer.data.harbor_tasks import task_row
from trainer.data.rows import LocatedRow, WrittenFloat, place, too_deep, too_large
from trainer.data.tables import Table, default_delimiter

CHUNK = 2**20
GZIP = b"\x1f\x8b"
# Joined files have byte-order marks between rows, and some Windows tools end a file with Ctrl-Z.
WHITESPACE = re.compile(r"[\s\ufeff\x1a]*")
JSON_ROWS = re.compile(WHITESPACE.pattern + r'((\[\s*)?\{\s*["}]|\[\s*\]|\Z)')
# A syntax error this close to the window's end may be a token cut in two, such as -Infinity.
LONGEST_TOKEN = 12
OTHER_FORMATS = {
    b"version https://git-lfs": (
        "is a Git LFS pointer, and not the data. Fetch that with `git lfs pull`."
    ),
    b"PK\x03\x04": (
        "is a spreadsheet or a ZIP archive. Save the sheet as CSV UTF-8, or unpack the archive."
    ),
    b"\xd0\xcf\x11\xe0": "is an Excel file. Save the sheet as CSV UTF-8.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or compress it with gzip.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or compress it with gzip.",
    b"BZh9": "is compressed with bzip2. Unpack it, or compress it with gzip.",
    b"<!doctype html": "is a web page. Download the raw file instead.",
    b"<!DOCTYPE html": "is a web page. Download the raw file instead.",
}
"""What a file is that begins with these bytes."""


def read_rows(file: Path, config: DataConfig) -> Iterator[LocatedRow]:
    """Yield each row of a file with its location."""
    for part in read_parts(file, config, no_bar):
        yield from part.rows() if isinstance(part, Block) else [part]


def read_parts(file: Path, config: DataConfig, show: Bar) -> Iterator[LocatedRow | Block]:
    """Yield a file's rows, in blocks if it stores columns, and `show` the fraction read."""
    try:
        with file.open("rb") as raw:
            size = file.stat().st_size  # A pipe has size 0.
            for number, part in enumerate(_parts(file, raw, config)):
                if size and (number % BATCH_ROWS == 0 or isinstance(part, Block)):
                    show(raw.tell() / size)
                yield part
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise UserError(
            f"{file} cannot be read: {first_line(error).rstrip('.')}. Check its permissions, or "
            "copy it again."
        ) from None


def _parts(file: Path, raw: Any, config: DataConfig) -> Iterable[LocatedRow | Block]:
    if file.name == TASK_FILE:
        return [task_row(file)]
    # pyarrow and datasets go by the suffix, which is often wrong or absent, as for a pipe.
    magic = raw.peek(32)
    for start, problem in OTHER_FORMATS.items():
        if magic.startswith(start):
            raise UserError(f"{file} {problem}")
    if magic.startswith(PARQUET):
        return parquet_blocks(file, raw, config.max_row_bytes)
    if magic.startswith((ARROW_FILE, ARROW_STREAM)):
        return arrow_blocks(file, raw, magic.startswith(ARROW_FILE))
    stream: Any = gzip.GzipFile(fileobj=raw) if magic.startswith(GZIP) else raw
    head = stream.peek(CHUNK)
    encoding = json.detect_encoding(head)
    if default_delimiter(file) and not JSON_ROWS.match(head.decode(encoding, "ignore")):
        return Table(file, stream, config)
    # Invalid text becomes surrogates, so that the error can later name its row and column.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return _JsonRows(file, io.TextIOWrapper(stream, encoding, errors), config.max_row_bytes)


class _JsonRows:
    """An iterator over one JSON array, or over consecutive JSON values, in bounded memory.

    It moves a window over the text, and the standard library's decoder parses each row in it.
    `json.load` would hold the entire file. `pyarrow.json` reads no top-level array, rejects a
    column whose type varies, and turns text into timestamps. ijson refuses the NaN that Python
    writes, replaces invalid text with `?`, and names no line in its errors.
    """

    def __init__(self, file: Path, text: IO[str], max_row_bytes: int) -> None:
        self._file, self._text, self._limit = file, text, max_row_bytes
        self._window, self._offset = "", 0
        self._line, self._row_number = 1, 0
        self._decode = json.JSONDecoder(parse_float=WrittenFloat.parse).raw_decode

    def __iter__(self) -> Iterator[LocatedRow]:
        if self._peek() not in ("[", "{", ""):
            raise UserError(
                f"{self._file} is not Parquet, JSON or JSON Lines. It starts with "
                f"{self._window[:40]!r}. Convert it to one of those or, if it is a table, name it "
                ".csv or .tsv."
            )
        if self._peek() != "[":
            while self._peek():
                yield self._read_row()
            return
        self._advance(self._offset + 1)
        while self._peek() != "]":
            yield self._read_row()
            if self._peek() not in (",", "]"):
                raise UserError(
                    f"{self._place()} is followed by neither a comma nor ]. Is the file cut short?"
                )
            if self._peek() == ",":
                self._advance(self._offset + 1)
        self._advance(self._offset + 1)
        if self._peek():
            raise UserError(
                f"{self._file}, line {self._line}: text follows the array. Each row must be an "
                "object."
            )

    def _place(self) -> str:
        return place(self._file, self._row_number, self._line)

    def _read_row(self) -> LocatedRow:
        self._row_number += 1
        while True:
            try:
                value, end = self._decode(self._window, self._offset)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._window) - LONGEST_TOKEN
                is_truncated = is_near_end or error.msg.startswith("Unterminated")
                if is_truncated and len(self._window) - self._offset > self._limit:
                    raise too_large(self._place(), self._limit) from None
                if is_truncated and self._read_more():
                    continue
                near = self._window[max(error.pos - 20, self._offset) : error.pos + 20]
                raise UserError(
                    f"{self._place()} is not valid JSON: {error.msg.removesuffix(' at')} near "
                    f"{near!r}. Fix or remove the row."
                ) from None
            except RecursionError:
                raise too_deep(self._place()) from None
            except ValueError as error:
                raise UserError(
                    f"{self._place()} cannot be read: {first_line(error)}. Fix the row."
                ) from None
            location = self._place()
            self._advance(end)
            return location, value

    def _peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            self._advance(WHITESPACE.match(self._window, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._window) or not self._read_more():
                return self._window[self._offset : self._offset + 1]

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._offset, to)
        self._offset = to

    def _read_more(self) -> bool:
        more = self._text.read(max(CHUNK, len(self._window) - self._offset))
        if more:
            self._window, self._offset = self._window[self._offset :] + more, 0
        return bool(more)
