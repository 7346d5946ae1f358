"""Record what a run or an evaluation starts with. A failure here only logs a warning."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from config.errors import first_line
from config.log import log
from config.schema import Config
from config.show import without_secrets
from rollout.batch import Array
from trainer.data.mixed_rows import MixedRows
from trainer.run.code_copy import CodeCopy
from trainer.run.user_files import user_files
from trainer.run.versions import commits, packages
from trainer.storage.provenance import (
    PROVENANCE,
    Provenance,
    Rows,
    read_provenance,
    write_provenance,
)


class ProvenanceRecorder:
    """It reads the user's code as it is made, which should be just before that code is loaded.

    Data and models may then take minutes, in which the user edits the files for the next run.
    """

    def __init__(self, config: Config) -> None:
        self._code: CodeCopy | None = None
        with _only_warning():
            files = user_files(config)
            self._commits = commits(files.values())
            self._code = CodeCopy(files)

    def start(
        self, config: Config, splits: dict[str, MixedRows], weights: dict[str, str], step: int = 0
    ) -> Provenance | None:
        """Return the record of this start, or None if the code could not be read."""
        if not self._code:
            return None
        return Provenance(
            step,
            self._code.without_secrets(),
            dict(_data(splits)),
            weights,
            self._commits,
            packages(),
            json.loads(json.dumps(without_secrets(config))),
        )

    def write(
        self,
        folder: Path,
        config: Config,
        splits: dict[str, MixedRows],
        weights: dict[str, str],
        step: int = 0,
        is_continued: bool = False,
    ) -> None:
        """Add this start to the folder's record, unless it equals the one before."""
        with _only_warning():
            if start := self.start(config, splits, weights, step):
                _add(folder, start, read_provenance(folder) if is_continued else [])
                return
        # An earlier record would pass for that of the steps to come.
        with suppress(OSError):
            (folder / PROVENANCE).rename(folder / f"outdated_{PROVENANCE}")


def _add(folder: Path, start: Provenance, stored: list[Provenance]) -> None:
    # The steps of a later start have been set aside.
    earlier = [one for one in stored if one.step < start.step]
    is_same = earlier and replace(earlier[-1], step=start.step) == start
    write_provenance(folder, earlier if is_same else [*earlier, start])


@contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # No fault of this record is worth a run.
        log.warning(
            "warning: %s cannot be written (%s), so the report will not show this run's code and "
            "data. The run goes on.",
            PROVENANCE,
            first_line(error),
        )


def _data(splits: dict[str, MixedRows]) -> Iterator[tuple[str, Rows]]:
    for split, mixed in splits.items():
        for environment, rows in mixed.by_environment.items():
            if len(rows):
                digests = _digest(rows.identities()), _digest(rows.store.identities)
                name = f"{split} of {environment}" if environment else split
                yield name, Rows(len(rows), *digests)


def _digest(identities: Array) -> str:
    return hashlib.blake2b(identities.tobytes(), digest_size=6).hexdigest()
