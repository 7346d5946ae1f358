"""Stream the rows of an Arrow file."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from trainer.console.bars import Bar
from trainer.data.blocks import BATCH_ROWS, Block, Origin, in_blocks
from trainer.data.column_types import column_types

ARROW_FILE, ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff"
"""The bytes with which Arrow's two formats begin."""


def arrow_blocks(file: Path, is_file: bool, show: Bar) -> Iterator[Block]:
    """Yield the rows of a file in either of Arrow's formats.

    The library `datasets` writes the stream format.
    """
    with pa.OSFile(str(file)) as raw:
        reader = pa.ipc.open_file(raw) if is_file else pa.ipc.open_stream(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        slices = (
            batch.slice(start, BATCH_ROWS)
            for batch in batches
            for start in range(0, len(batch), BATCH_ROWS)
        )
        for block in in_blocks(Origin(file, {}, column_types(reader.schema)), slices):
            show(raw.tell() / raw.size())
            yield block
