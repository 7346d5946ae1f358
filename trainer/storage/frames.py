"""An append-only file of frames, each with a step, a JSON header and compressed blobs.

A frame is written with one call and says how long it is, so a reader can tell where a killed
writer has stopped. Steps never fall from one frame to the next.
"""

import os
import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa

MAGIC = b"TDGL"
START = struct.Struct("<4sIHB")
"""The magic bytes, the step, the header's length and the number of blobs."""
BLOB = struct.Struct("<III")
"""A blob's stored length, its length once decompressed, and its checksum."""
ZSTD = pa.Codec("zstd")


class Frame(NamedTuple):
    """A frame whose blobs have not been read."""

    step: int
    header: bytes
    blobs: list[tuple[int, int, int, int]]
    """Each blob's offset in the file, followed by the values of `BLOB`."""
    end: int

    def blob(self, file: BinaryIO, index: int) -> pa.Buffer:
        """Return a blob's bytes. Raise ValueError if they are damaged."""
        offset, stored_length, length, checksum = self.blobs[index]
        stored = os.pread(file.fileno(), stored_length, offset)
        if zlib.crc32(stored) != checksum:
            raise ValueError(f"Step {self.step} is damaged.")
        return ZSTD.decompress(stored, length)


def encoded(step: int, header: bytes, blobs: list[bytes]) -> bytes:
    stored = [ZSTD.compress(blob, asbytes=True) for blob in blobs]
    entries = [
        BLOB.pack(len(own), len(blob), zlib.crc32(own))
        for own, blob in zip(stored, blobs, strict=True)
    ]
    return b"".join([START.pack(MAGIC, step, len(header), len(blobs)), header, *entries, *stored])


def append(path: Path, frames: bytes) -> None:
    """Append whole frames. A failure leaves no part of them."""
    # Without a buffer, closing the file cannot write what a failure has just cut off.
    with path.open("ab", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            while frames:
                frames = frames[file.write(frames) :]
        except OSError:
            file.truncate(size)
            raise


def frames_in(file: BinaryIO) -> Iterator[Frame]:
    """Yield the frames, up to one that is incomplete."""
    size, offset = os.fstat(file.fileno()).st_size, 0
    while len(start := os.pread(file.fileno(), START.size, offset)) == START.size:
        magic, step, header_length, blob_count = START.unpack(start)
        length = header_length + blob_count * BLOB.size
        described = os.pread(file.fileno(), length, offset + START.size)
        if magic != MAGIC or len(described) < length:
            return
        offset += START.size + length
        blobs = []
        for entry in BLOB.iter_unpack(described[header_length:]):
            blobs.append((offset, *entry))
            offset += entry[0]
        if offset > size:
            return
        yield Frame(step, described[:header_length], blobs, offset)


def surplus_from(path: Path, last_step: int) -> int | None:
    """Return where later steps or an incomplete frame begin, or None if the file has neither."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        end = max((frame.end for frame in frames_in(file) if frame.step <= last_step), default=0)
    return end if end < path.stat().st_size else None


def move_tail(path: Path, offset: int, target: Path) -> None:
    """Move all from this offset on to a file of its own."""
    with path.open("rb+") as file, target.open("wb") as tail:
        file.seek(offset)
        shutil.copyfileobj(file, tail)
        tail.flush()  # A full disk must raise before anything is cut off.
        file.truncate(offset)
