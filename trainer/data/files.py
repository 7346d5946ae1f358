"""Stream the rows of Parquet, JSON and JSON Lines files, as people really save them."""

import codecs
import glob
import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from config.errors import UserError, first_line
from trainer.console.bars import Bar, no_bar

PlacedRow = tuple[str, Any]
"""A row, after its file and number as messages give them."""
CHUNK = 2**20
BATCH_ROWS = 256
GAP = re.compile(r"[\s\ufeff\x1a]*")
# The longest JSON token that can be cut in two without leaving an open string, such as -Infinity.
LONGEST_TOKEN = 12


def find_files(patterns: list[str], key: str) -> list[Path]:
    files, problems = [], []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not found and (on_hub := re.fullmatch(r"([\w.-]+/[\w.-]+)@(\w+)", pattern)):
            found = hub_files(
                on_hub[1], f"*/{on_hub[2]}-*.parquet", f"Download it elsewhere, and name its files in {key}."
            )
        if path.is_dir():
            problems.append(f"{key}: {path} is a folder. Name its files, as in '{path}/*.parquet'.")
        elif not found:
            problems.append(f"{key}: there is no file {path.absolute()}. Check the path.")
        files += [file for file in found if not file.is_dir()]
    if problems:
        raise UserError(*problems)
    return files


def hub_files(repository: str, pattern: str, fix: str) -> list[Path]:
    from huggingface_hub import snapshot_download

    try:
        files = sorted(Path(snapshot_download(repository, repo_type="dataset", allow_patterns=pattern)).glob(pattern))
        cause = f"it has no {pattern}"
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the system's.
        files, cause = [], first_line(error)
    if not files:
        raise UserError(f"The hub did not supply {repository} ({cause}). {fix}")
    return files


def too_large(place: str, limit: int) -> UserError:
    return UserError(f"{place} is larger than the {limit:,} bytes of data.max_row_bytes. Remove it, or raise that.")


def too_deep(place: str) -> UserError:
    return UserError(f"{place} is nested deeper than data.max_row_depth allows. Flatten it, or raise that.")


def read_rows(file: Path, max_row_bytes: int, show: Bar = no_bar) -> Iterator[PlacedRow]:
    """The content decides the format, since files named .json often hold lines."""
    try:
        with file.open("rb") as raw:
            start = raw.peek(4)[:4]
            if start == b"PAR1":
                yield from _parquet_rows(file, max_row_bytes, show)
            else:
                stream: Any = gzip.GzipFile(fileobj=raw) if start.startswith(b"\x1f\x8b") else raw
                text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="tandem-keep")
                size = file.stat().st_size  # That of a pipe is 0.
                for number, row in enumerate(_JsonRows(file, text, max_row_bytes)):
                    if size and not number % BATCH_ROWS:
                        show(raw.tell() / size)
                    yield row
    except (OSError, EOFError, pa.ArrowException) as error:
        raise UserError(f"{file} cannot be read: {first_line(error)} Check its rights, or copy it again.") from None


def _keep_bad_bytes(error: Any) -> tuple[str, int]:
    """As a lone surrogate, so that the row that holds them is the one to be named."""
    return "\udcff", error.end


codecs.register_error("tandem-keep", _keep_bad_bytes)


def _parquet_rows(file: Path, max_row_bytes: int, show: Bar) -> Iterator[PlacedRow]:
    number = 0
    with pq.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False) as parquet:
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if group.total_byte_size > max(max_row_bytes * group.num_rows, CHUNK):
                raise too_large(f"{file}, one of rows {number + 1} to {number + group.num_rows},", max_row_bytes)
            for batch in parquet.iter_batches(BATCH_ROWS, row_groups=[index], use_threads=False):
                show(number / parquet.metadata.num_rows)
                for row in batch.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    yield f"{file}, row {number}", row


class _JsonRows:
    """The items of one array, or values that follow each other, read through a window of bounded size."""

    def __init__(self, file: Path, text: IO[str], max_row_bytes: int) -> None:
        self._file, self._text, self._limit = file, text, max_row_bytes
        self._window, self._at = "", 0
        self._line, self._row = 1, 0
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[PlacedRow]:
        if self._next_character() not in ("[", "{", ""):
            raise UserError(f"{self._file} is not Parquet, JSON or JSON Lines. It starts with {self._window[:40]!r}.")
        if self._next_character() != "[":
            while self._next_character():
                yield self._value()
            return
        self._advance(self._at + 1)
        while self._next_character() != "]":
            yield self._value()
            if self._next_character() not in (",", "]"):
                raise UserError(f"{self._place()} is followed by neither a comma nor ]. Is the file cut short?")
            self._advance(self._at + (self._next_character() == ","))
        self._advance(self._at + 1)
        if self._next_character():
            raise UserError(f"{self._file}, line {self._line}: text follows the array. Each row must be an object.")

    def _place(self) -> str:
        return f"{self._file}, row {self._row}" + (f" (line {self._line})" if self._line != self._row else "")

    def _value(self) -> PlacedRow:
        self._row += 1
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._window) - LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if cut and len(self._window) - self._at > self._limit:
                    raise too_large(self._place(), self._limit) from None
                if cut and self._read_more():
                    continue
                near = self._window[max(error.pos - 20, self._at) : error.pos + 20]
                raise UserError(
                    f"{self._place()} is not valid JSON: {error.msg.removesuffix(' at')} near {near!r}."
                ) from None
            except RecursionError:
                raise too_deep(self._place()) from None
            except ValueError as error:
                raise UserError(f"{self._place()} cannot be read: {first_line(error)}") from None
            place = self._place()
            self._advance(end)
            return place, value

    def _next_character(self) -> str:
        while True:
            self._advance(GAP.match(self._window, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._text.read(max(CHUNK, len(self._window) - self._at))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)
