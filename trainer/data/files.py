"""Stream the rows of a data file in any format, and read JSON and JSON Lines."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from config.errors import UserError, first_line
from config.schema import DataConfig
from trainer.console.bars import Bar, no_bar
from trainer.data.arrow import ARROW_FILE, ARROW_STREAM, arrow_blocks
from trainer.data.blocks import Block
from trainer.data.parquet import parquet_blocks
from trainer.data.rows import LocatedRow, WrittenFloat, too_deep, too_large
from trainer.data.tables import csv_rows, default_delimiter

CHUNK = 2**20
BATCH_ROWS = 256
# Joined files have byte-order marks between rows, and some Windows tools end a file with Ctrl-Z.
WHITESPACE = re.compile(r"[\s\ufeff\x1a]*")
JSON_ROWS = re.compile(r'(\[\s*)?\{\s*["}]|\[\s*\]')
# A syntax error this close to the window's end may be a token cut in two, such as -Infinity.
LONGEST_TOKEN = 12
UNPACK = "Unpack it, or compress it with gzip."
OTHER_FORMATS = {
    b"version https://git-lfs": (
        "is a Git LFS pointer, and not the data. Fetch that with `git lfs pull`."
    ),
    b"PK\x03\x04": (
        "is a spreadsheet or a ZIP archive. Save the sheet as CSV UTF-8, or unpack the archive."
    ),
    b"\xd0\xcf\x11\xe0": "is an Excel file. Save the sheet as CSV UTF-8.",
    b"\x28\xb5\x2f\xfd": f"is compressed with zstd. {UNPACK}",
    b"\xfd7zXZ": f"is compressed with xz. {UNPACK}",
    b"BZh9": f"is compressed with bzip2. {UNPACK}",
    b"<!doctype html": "is a web page. Download the raw file instead.",
    b"<!DOCTYPE html": "is a web page. Download the raw file instead.",
}
"""What a file is that begins with these bytes."""


def read_rows(file: Path, config: DataConfig) -> Iterator[LocatedRow]:
    """Yield each row of a file with its location."""
    for part in read_parts(file, config, no_bar):
        yield from part.rows() if isinstance(part, Block) else [part]


def read_parts(file: Path, config: DataConfig, show: Bar) -> Iterator[LocatedRow | Block]:
    """Yield a file's rows, in blocks if it stores columns, and report the fraction read to
    `show`."""
    max_row_bytes = config.max_row_bytes
    try:
        with file.open("rb") as raw:
            # pyarrow and datasets go by the file's suffix, which is often wrong or absent, as it is
            # for a pipe.
            magic = raw.peek(32)[:32]
            for start, problem in OTHER_FORMATS.items():
                if magic.startswith(start):
                    raise UserError(f"{file} {problem}")
            if magic.startswith(b"PAR1"):
                yield from parquet_blocks(file, max_row_bytes, show)
                return
            if magic.startswith((ARROW_FILE, ARROW_STREAM)):
                yield from arrow_blocks(file, magic.startswith(ARROW_FILE), show)
                return
            stream: Any = gzip.GzipFile(fileobj=raw) if magic.startswith(b"\x1f\x8b") else raw
            text = io.TextIOWrapper(
                stream, json.detect_encoding(stream.peek(4)[:4]), errors="tandem-keep"
            )
            size = file.stat().st_size  # A pipe has size 0.
            json_rows = _JsonRows(file, text, max_row_bytes)
            if default_delimiter(file) and not json_rows.holds_objects:
                yield from csv_rows(file, config, show)
                return
            for number, row in enumerate(json_rows):
                if size and number % BATCH_ROWS == 0:
                    show(raw.tell() / size)
                yield row
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = first_line(error).rstrip(".")
        raise UserError(
            f"{file} cannot be read: {cause}. Check its permissions, or copy it again."
        ) from None


def _keep_bad_bytes(error: Any) -> tuple[str, int]:
    """Decode invalid bytes as a lone surrogate, so that the error can later name their row and
    column.

    Python's own `surrogateescape` does this for UTF-8, but raises on UTF-16.
    """
    return "\udcff", error.end


codecs.register_error("tandem-keep", _keep_bad_bytes)


class _JsonRows:
    """An iterator over the items of one JSON array, or over consecutive JSON values, in bounded
    memory.

    `json.load` would hold the entire file in memory. `pyarrow.json` reads no top-level array,
    rejects a column whose type varies between rows, turns text that looks like a date into a
    timestamp, and fills absent fields with nulls. So this class moves a window over the text, and
    the standard library's decoder parses each row in it.
    """

    def __init__(self, file: Path, text: IO[str], max_row_bytes: int) -> None:
        self._file, self._text, self._limit = file, text, max_row_bytes
        self._window, self._offset = "", 0
        self._line, self._row_number = 1, 0
        self._decode = json.JSONDecoder(parse_float=WrittenFloat.parse).raw_decode

    @property
    def holds_objects(self) -> bool:
        """Whether the text begins as JSON rows do, or is empty."""
        return not self._peek() or bool(JSON_ROWS.match(self._window, self._offset))

    def __iter__(self) -> Iterator[LocatedRow]:
        if self._peek() not in ("[", "{", ""):
            cause = f"It starts with {self._window[:40]!r}"
            fix = "Convert it to one of those or, if it is a table, name it .csv or .tsv."
            raise UserError(f"{self._file} is not Parquet, JSON or JSON Lines. {cause}. {fix}")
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
        location = f"{self._file}, row {self._row_number}"
        return location if self._line == self._row_number else f"{location} (line {self._line})"

    def _read_row(self) -> LocatedRow:
        self._row_number += 1
        while True:
            try:
                value, end = self._decode(self._window, self._offset)
            except json.JSONDecodeError as error:
                is_truncated = error.pos > len(
                    self._window
                ) - LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if is_truncated and len(self._window) - self._offset > self._limit:
                    raise too_large(self._place(), self._limit) from None
                if is_truncated and self._read_more():
                    continue
                near = self._window[max(error.pos - 20, self._offset) : error.pos + 20]
                cause = f"{error.msg.removesuffix(' at')} near {near!r}"
                raise UserError(
                    f"{self._place()} is not valid JSON: {cause}. Fix or remove the row."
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
        """Skip whitespace and return the next character, or an empty string at the end of the
        file."""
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
