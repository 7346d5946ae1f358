"""Validate every row once and keep it on disk, so that memory holds a few numbers per row."""

import itertools
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable

import numpy as np

from config.errors import UserError, raise_problems
from config.schema import DataConfig
from rollout.batch import Array
from trainer.data.blocks import Block
from trainer.data.examples import Example
from trainer.data.identity import IDENTITY, identity_of
from trainer.data.plain_rows import PlainRowCheck, PlainRows
from trainer.data.row_file import RowFile
from trainer.data.rows import (
    SURROGATE,
    BadRowError,
    LocatedRow,
    Row,
    column_with_bad_text,
    depth_exceeds,
    too_deep,
    too_large,
)

BAD_ROWS_SHOWN = 10


class ExampleStore:
    """A sequence of examples on disk.

    Building it checks every row, and raises the bad rows together.

    The rows that `check` vouches for are parsed with `read` when they are drawn, and all others at
    once.
    """

    def __init__(
        self,
        data_sets: Iterable[Iterable[LocatedRow | Block]],
        config: DataConfig,
        read: Callable[[str, Row], Example],
        check: PlainRowCheck | None,
    ) -> None:
        self._read, self._config = read, config
        self._file = RowFile()
        self._entries = array("q")
        """The index of each row in the file."""
        self.prompt_bytes = array("q")
        """The size of each row's text and images, which estimates its length in tokens."""
        self.first_location_of_source: dict[str, str] = {}
        """The first row of each data source, among those that a reward function scores."""
        self._identities = bytearray()
        self.has_images = False
        self.styles: set[str] = set()
        """The values of `Example.style` that occur."""
        self.sources: set[str] = set()
        self.data_set_ends: list[int] = []
        """For each data set, the number of rows in it and in those before it."""
        problems: list[str] = []
        try:
            for parts in data_sets:
                for part in parts:
                    if not isinstance(part, Block):
                        self._add_all([part], problems)
                    elif check and (plain := check.plain_rows(part)):
                        self._add_block(plain, problems)
                    else:
                        self._add_all(part.rows(), problems)
                self.data_set_ends.append(len(self))
            self._file.flush()
        except UserError as error:
            problems += error.problems
        except OSError as error:
            problems.append(
                f"The rows cannot be kept in {tempfile.gettempdir()} ({error.strerror}). Set "
                "TMPDIR."
            )
        raise_problems(problems)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, row: int) -> Example:
        return self.take([row])[0]

    def take(self, rows: Iterable[int]) -> list[Example]:
        """Return these rows. In ascending order, that is faster than drawing one at a time."""
        return [
            Example(*pickle.loads(one)) if isinstance(one, bytes) else self._read(*one)
            for one in self._file.take(self._entries[row] for row in rows)
        ]

    @property
    def identities(self) -> Array:
        return np.frombuffer(self._identities, IDENTITY)

    def _add_block(self, plain: PlainRows, problems: list[str]) -> None:
        """Add a block's plain rows and the others, in the order of their file."""
        entries = self._file.add_columns(plain.origin, plain.columns, plain.numbers)

        added = 0
        # The last pair has no row, and adds the plain rows that follow all others.
        for plain_before, row in itertools.chain(plain.others, [(len(entries), None)]):
            self._entries.frombytes(entries[added:plain_before].tobytes())
            self._identities += plain.identities[added:plain_before].tobytes()
            self.prompt_bytes.frombytes(plain.prompt_bytes[added:plain_before].tobytes())
            self._add_all([row] if row else [], problems)
            added = plain_before

    def _add_all(self, rows: Iterable[LocatedRow], problems: list[str]) -> None:
        for location, row in rows:
            try:
                self._add(location, row)
            except BadRowError as error:
                problems.append(f"{location}, {error}")
            if len(problems) == BAD_ROWS_SHOWN:
                raise UserError(f"Reading stopped after {BAD_ROWS_SHOWN} bad rows.")

    def _add(self, location: str, row: object) -> None:
        if not isinstance(row, dict):
            raise UserError(f"{location} must be an object with named columns, not {row!r:.60}.")
        if depth_exceeds(row, self._config.max_row_depth):
            raise too_deep(location)
        example = self._read(location, row)
        stored = pickle.dumps(tuple(example))
        if len(stored) > self._config.max_row_bytes:
            raise too_large(location, self._config.max_row_bytes)
        # In a pickle every surrogate starts with this byte, so most rows need no closer look.
        may_have_bad_text = b"\xed" in stored and not SURROGATE.search(location)
        if may_have_bad_text and (column := column_with_bad_text(row)):
            raise BadRowError(
                ascii(column)[1:-1], "it is not valid Unicode. Save the file as UTF-8."
            )
        self._entries.append(self._file.add_pickle(stored))
        self._identities += identity_of(example)
        image_bytes = sum(
            len(image.source) if isinstance(image.source, bytes) else 1000
            for image in example.images
        )
        text_bytes = sum(len(message["content"].encode()) for message in example.messages)
        self.prompt_bytes.append(text_bytes + image_bytes)
        self.has_images |= bool(example.images)
        self.styles.add(example.style)
        self.sources.add(example.data_source)
        if example.style == "rule":
            self.first_location_of_source.setdefault(example.data_source, location)
