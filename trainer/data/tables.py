"""Stream the rows of CSV, TSV and Arrow files. pyarrow reads them."""

import codecs
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from config.errors import UserError, first_line
from config.log import log
from config.schema import DataConfig
from trainer.console.bars import Bar
from trainer.data.blocks import BATCH_ROWS, Block, Origin, in_blocks, null_fields_of
from trainer.data.rows import LocatedRow

DELIMITERS = {".csv": ",", ".tsv": "\t"}
ARROW_FILE, ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff"
"""The bytes with which Arrow's two formats begin."""
# A row of a CSV file must fit one block, and pyarrow reads some dozens of blocks ahead.
BLOCK_BYTES = 2**22
OTHER_DELIMITER = "If its columns are separated by something else, set data.csv.delimiter=\"';'\", for example."
TITLE = "If lines stand above its header, set data.csv.skip_rows to their number."
STRAY_QUOTE = (
    "a quoted cell spans lines that look like rows. If a stray quote has joined them, mend it, or set "
    "data.csv.quoted=false for a file in which quotes are plain text."
)
OTHER_ENCODING = "Save it as CSV UTF-8, or name its encoding in data.csv.encoding, such as cp1252 or utf-16."


def default_delimiter(file: Path) -> str | None:
    """Return the delimiter that a file's name implies, or None if it is not named as a table."""
    return DELIMITERS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def csv_rows(file: Path, config: DataConfig, show: Bar) -> Iterator[LocatedRow]:
    """Yield each row that is not empty. Every cell is text, so that `007` stays as it is, and an empty one is None."""
    delimiter, may_warn = _delimiter(file, config), True
    try:
        names = _checked_header(file, _open_csv(file, file, config, []).schema.names)
        with pa.OSFile(str(file)) as raw:
            # Rows are counted as a spreadsheet counts them, with the header.
            number, cells = config.csv.skip_rows + 1, tuple[Any, ...]()
            for batch in _open_csv(raw, file, config, names):
                show(raw.tell() / raw.size())
                for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    if may_warn and _looks_like_several_rows(cells, delimiter):
                        log.warning("warning: %s, row %d: %s", file, number, STRAY_QUOTE)
                        may_warn = False
                    if any(cells):
                        yield f"{file}, row {number}", dict(zip(names, cells, strict=True))
        if cells and _is_unclosed(file, cells[-1]):
            raise UserError(
                f"{file}, row {number}: a quote is never closed, so the rest of the file is in one cell. Close it."
            )
    except (pa.ArrowInvalid, UnicodeError) as error:
        raise UserError(f"{file} cannot be read as a table: {_explained(error)}") from None


def _delimiter(file: Path, config: DataConfig) -> str:
    delimiter = (config.csv.delimiter or default_delimiter(file) or ",").replace("\\t", "\t")
    if len(delimiter.encode()) != 1:
        raise UserError(f"data.csv.delimiter must be one ASCII character, or \\t, and is {delimiter!r}.")
    return delimiter


def _looks_like_several_rows(cells: tuple[Any, ...], delimiter: str) -> bool:
    """Return whether a cell holds a line that has exactly the delimiters of a whole row, between two other lines."""
    middles = (cell.split("\n")[1:-1] for cell in cells if cell and "\n" in cell)
    return len(cells) > 1 and any(
        lines and all(line.count(delimiter) == len(cells) - 1 for line in lines) for lines in middles
    )


def _is_unclosed(file: Path, last_cell: str | None) -> bool:
    """Return whether the file ends inside a quoted cell, which pyarrow does not take for an error."""
    if "\n" not in (last_cell or "") or file.suffix.lower() == ".gz":
        return False
    with file.open("rb") as raw:
        raw.seek(max(0, file.stat().st_size - 256))
        return not raw.read().rstrip(b"\r\n\0").endswith(b'"')


def _open_csv(source: Any, file: Path, config: DataConfig, text_columns: list[str]) -> Any:
    csv = config.csv
    try:
        codecs.lookup(csv.encoding)
    except LookupError:
        raise UserError(f"data.csv.encoding: Python knows no {csv.encoding}. Name one such as cp1252.") from None
    return pyarrow.csv.open_csv(
        pa.input_stream(source, compression="gzip" if file.suffix.lower() == ".gz" else None),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=BLOCK_BYTES, skip_rows=csv.skip_rows, encoding=csv.encoding
        ),
        pyarrow.csv.ParseOptions(
            delimiter=_delimiter(file, config), quote_char=csv.quoted and '"', newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(text_columns, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )


def _checked_header(file: Path, names: list[str]) -> list[str]:
    header = f"{file} has the header {', '.join(names)!r:.100}"
    if any("\0" in name for name in names):
        raise UserError(f"{file} is not UTF-8. {OTHER_ENCODING}")
    if len(names) == 1 and any(mark in names[0] for mark in ";\t|,"):
        raise UserError(f"{header}, which is only one column. {OTHER_DELIMITER}")
    if len(names) > 1 and not any(names[1:]):
        raise UserError(f"{header}, which names one column at most. {TITLE}")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{header}, in which {repeated[0]!r:.60} occurs twice. Rename one.")
    return names


def _explained(error: Exception) -> str:
    cause = first_line(error).rstrip(".")[:200]
    if isinstance(error, UnicodeError) or "UTF8" in cause or "\0" in cause:
        return f"it is not in the expected encoding ({cause!r}). {OTHER_ENCODING}"
    if "straddl" in cause:
        return f"a row is larger than {BLOCK_BYTES >> 20} MiB, or a quote is never closed. Mend it, or use Parquet."
    if "Expected" in cause:
        return f"{cause}. A cell that holds the delimiter needs quotes. {OTHER_DELIMITER} {TITLE}"
    return f"{cause}."


def arrow_blocks(file: Path, is_file: bool, show: Bar) -> Iterator[Block]:
    """Yield the rows of a file in either of Arrow's formats. The library `datasets` writes the stream format."""
    with pa.OSFile(str(file)) as raw:
        reader = pa.ipc.open_file(raw) if is_file else pa.ipc.open_stream(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        slices = (batch.slice(start, BATCH_ROWS) for batch in batches for start in range(0, len(batch), BATCH_ROWS))
        for block in in_blocks(Origin(file, {}, null_fields_of(reader.schema)), slices):
            show(raw.tell() / raw.size())
            yield block
