"""Stream the rows of CSV and TSV files.

The standard library reads them, since pyarrow accepts text after a closing quote and then joins
rows or drops the quotes.
"""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from config.errors import UserError, first_line
from config.log import warn_once
from config.schema import DataConfig
from trainer.data.headers import folded
from trainer.data.rows import LONGEST_LITERAL, LocatedRow, place, too_large

DELIMITERS = {".csv": ",", ".tsv": "\t"}

TITLE = "If lines stand above its header, set data.csv.skip_rows to their number."
PLAIN_QUOTES = "set data.csv.quoted=false for a file in which quotes are plain text."
OTHER_ENCODING = (
    "Save it as CSV UTF-8, or name its encoding in data.csv.encoding, such as cp1252 or utf-16."
)
QUOTED_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy writes no commas, so Python would join the texts into one.
ARRAY_OF_TEXTS = re.compile(rf"\[(?:{QUOTED_TEXT})(?:\s+(?:{QUOTED_TEXT}))+\]")


def default_delimiter(file: Path) -> str | None:
    """Return the delimiter that a file's name implies, or None if it is not named as a table."""
    return DELIMITERS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


class Table:
    """An iterator over the rows that are not blank, numbered as a spreadsheet numbers them.

    A cell is text, so `007` stays as it is, or None if empty.
    """

    def __init__(self, file: Path, stream: IO[bytes], config: DataConfig) -> None:
        self._file = file
        self._config = config
        try:
            self._text = io.TextIOWrapper(stream, config.csv.encoding, newline="")
        except LookupError:
            raise UserError(
                f"data.csv.encoding: Python knows no {config.csv.encoding}. Name one such as "
                "cp1252."
            ) from None
        # The limit holds for the whole process, so it is never lowered.
        csv.field_size_limit(max(csv.field_size_limit(), config.max_row_bytes))
        self._delimiter = _delimiter(file, config)
        self._row = self._first_line = self._lines_read = 0

    def __iter__(self) -> Iterator[LocatedRow]:
        lines = self._lines()
        self._row = len(list(islice(lines, self._config.csv.skip_rows)))
        if not (header := next(self._records(lines, has_spaces=False), None)):
            return
        # A file that was typed with a space after each comma shows that in its header.
        has_spaces = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        # The header was read before its spaces were known, and a quote after a space is plain text.
        names = [name.strip().strip('"' if has_spaces else "") for name in header]
        _check_header(self._file, names)
        known = sorted(map(folded, names))
        answers = self._answer_columns(names)
        for cells in self._records(lines, has_spaces):
            if len(cells) != len(names):
                raise UserError(
                    f"{self._place()} has {len(cells)} cell(s), and the header "
                    f"{', '.join(names)!r:.60} has {len(names)}. A cell that holds the delimiter "
                    f"needs quotes. {_delimiter_hint(''.join(names))} {TITLE}"
                )
            if folded(cells[0]) in known and sorted(map(folded, cells)) == known:
                # Files have been joined, and the next may have its columns in another order.
                spelling = {folded(name): name for name in names}
                names = [spelling[folded(cell)] for cell in cells]
                continue
            if _looks_like_several_rows(cells, self._delimiter):
                warn_once(
                    str(self._file),
                    "warning: %s: a quoted cell spans lines that look like rows. If a stray quote "
                    f"has joined them, mend it, or {PLAIN_QUOTES}",
                    self._place(),
                )
            row: dict[str, Any] = {
                name: cell or None for name, cell in zip(names, cells, strict=True)
            }
            for name in answers:
                row[name] = self._answer(name, row[name])
            yield self._place(), row

    def _lines(self) -> Iterator[str]:
        limit = self._config.max_row_bytes
        try:
            while line := self._text.readline(limit + 1):
                self._lines_read += 1
                if len(line) > limit:
                    raise too_large(f"{self._file}, line {self._lines_read},", limit)
                yield line.removeprefix("\ufeff")  # Each of several joined files may have it.
        except UnicodeError as error:
            raise UserError(
                f"{self._file} cannot be read as a table: it is not in the expected encoding "
                f"({first_line(error)}). {OTHER_ENCODING}"
            ) from None

    def _records(self, lines: Iterator[str], has_spaces: bool) -> Iterator[list[str]]:
        """Yield the cells of each row that is not blank."""
        quoting: Any = csv.QUOTE_MINIMAL if self._config.csv.quoted else csv.QUOTE_NONE
        reader = csv.reader(
            lines,
            delimiter=self._delimiter,
            quoting=quoting,
            skipinitialspace=has_spaces,
            strict=True,
        )
        while True:
            self._row, self._first_line = self._row + 1, self._lines_read + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise UserError(f"{self._place()}: {self._explained(error)}") from None
            # Some Windows tools end a file with Ctrl-Z.
            if any(cell.strip() for cell in cells) and cells != ["\x1a"]:
                yield cells

    def _place(self) -> str:
        return place(self._file, self._row, self._first_line)

    def _explained(self, error: csv.Error) -> str:
        if "expected after" not in str(error):
            return (
                "a quote is never closed, or a cell is over data.max_row_bytes. Mend it, or "
                f"{PLAIN_QUOTES}"
            )
        return (
            f"text follows a closing quote in line {self._lines_read}. Put the whole cell in "
            f"quotes and double those inside it, or {PLAIN_QUOTES} {_delimiter_hint('')}"
        )

    def _answer_columns(self, names: list[str]) -> list[str]:
        key = self._config.answer_key
        if not key or self._config.csv.parse_answers is False:
            return []
        return [key] if key in names else [name for name in names if folded(name) == folded(key)]

    def _answer(self, column: str, cell: str | None) -> Any:
        """Return a ground truth. Whether `['a', 'b']` is a list or text, only the user knows."""
        if not cell or cell.lstrip()[:1] not in ("[", "{"):
            return cell
        parses = self._config.csv.parse_answers
        with suppress(ValueError, RecursionError):
            value = json.loads(cell)
            return value if parses else cell
        if (value := _as_pandas_saves(cell.strip())) is None:
            return cell
        if not parses:
            raise UserError(
                f"{self._place()}, column {column}: {cell:.60} may be text, or a "
                f"{type(value).__name__} as pandas saves one. Set data.csv.parse_answers=true to "
                "parse such cells, or false for text."
            )
        return value


def _as_pandas_saves(cell: str) -> Any:
    """Return the list, array or dict of texts of which this is the `str`, or None."""
    if len(cell) > LONGEST_LITERAL or "'" not in cell:
        return None
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if ARRAY_OF_TEXTS.fullmatch(cell):
            return list(map(ast.literal_eval, re.findall(QUOTED_TEXT, cell)))
        value = ast.literal_eval(cell)
        return value if isinstance(value, list | dict) else None
    return None


def _delimiter(file: Path, config: DataConfig) -> str:
    delimiter = (config.csv.delimiter or default_delimiter(file) or ",").replace("\\t", "\t")
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(
            f"data.csv.delimiter must be one character such as ; or \\t, and is {delimiter!r}."
        )
    return delimiter


def _delimiter_hint(header: str) -> str:
    if marks := [mark for mark in ";\t|," if mark in header]:
        mark = repr(max(marks, key=header.count))
        return f'If its columns are separated by {mark}, set data.csv.delimiter="{mark}".'
    return "If its columns are separated by something else, set data.csv.delimiter."


def _looks_like_several_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether the inner lines of a cell each have exactly the delimiters of a row."""
    middles = (cell.split("\n")[1:-1] for cell in cells if "\n" in cell)
    return len(cells) > 1 and any(
        lines and all(line.count(delimiter) == len(cells) - 1 for line in lines)
        for lines in middles
    )


def _check_header(file: Path, names: list[str]) -> None:
    header = f"{file} has the header {', '.join(names)!r:.100}"
    if any("\0" in name for name in names):
        raise UserError(f"{file} is not UTF-8. {OTHER_ENCODING}")
    if len(names) == 1 and any(mark in names[0] for mark in ";\t|,"):
        raise UserError(f"{header}, which is only one column. {_delimiter_hint(names[0])}")
    if len(names) > 1 and not any(names[1:]):
        raise UserError(f"{header}, which names one column at most. {TITLE}")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{header}, in which {repeated[0]!r:.60} occurs twice. Rename one.")
