"""provenance.json: the code, data and versions with which a run or an evaluation has started."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.storage.atomic import write_atomically
from trainer.storage.upgrade import read_record, record_text

PROVENANCE = "provenance.json"
TANDEM, USER = "Tandem", "your code"
"""The owners of the commits."""


@dataclass(frozen=True)
class CodeFile:
    """One of the user's files."""

    path: str
    digest: str
    text: str | None
    """Its content without secrets, or None if that is not kept."""


@dataclass(frozen=True)
class Rows:
    """One split of the data."""

    count: int
    digest: str
    files_digest: str
    """The digest of all rows that were read, before a seed or a limit chose among them."""


@dataclass(frozen=True)
class Commit:
    """The state of a git repository."""

    id: str
    is_dirty: bool


@dataclass(frozen=True)
class Provenance:
    """All that one start of a run depends on."""

    step: int = 0
    """The steps after this one were taken with it."""
    code: dict[str, CodeFile] = field(default_factory=dict)
    """The files, each under the setting that leads to it, so that a renamed one is still found."""
    data: dict[str, Rows] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each starting model."""
    commits: dict[str, Commit] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)


def write_provenance(folder: Path, starts: list[Provenance]) -> None:
    """Write the starts of a run. A text that several of them share is stored once."""
    records, texts = [asdict(start) for start in starts], {}
    for record in records:
        for file in record["code"].values():
            if (text := file.pop("text")) is not None:
                texts[file["digest"]] = text
    stored = record_text("provenance", {"starts": records, "texts": texts}, indent=1)
    write_atomically(folder / PROVENANCE, stored)


def read_provenance(folder: Path) -> list[Provenance]:
    """Return the starts of a run, the earliest first, or none if the file is missing or damaged."""
    try:
        record = read_record("provenance", folder / PROVENANCE)
        return [_start(start, record["texts"]) for start in record["starts"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []


def _start(record: dict[str, Any], texts: dict[str, str]) -> Provenance:
    code = {
        name: CodeFile(**file, text=texts.get(file["digest"]))
        for name, file in record["code"].items()
    }
    data = {name: Rows(**rows) for name, rows in record["data"].items()}
    commits = {name: Commit(**commit) for name, commit in record["commits"].items()}
    return replace(Provenance(**record), code=code, data=data, commits=commits)
