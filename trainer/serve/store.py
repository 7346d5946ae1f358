"""Checkpoints and snapshots on disk.

Each has a folder with a random name, so nothing that a client sends becomes part of a path. Its
record is written last and deleted first: a folder without one is left over, and is removed.
"""

import asyncio
import re
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from config.errors import UserError, first_line, one_line
from config.log import log
from trainer.storage.atomic import sync, write_atomically
from trainer.storage.upgrade import read_record, record_text

RECORD, RECORD_KIND = "checkpoint.json", "served_checkpoint"
TRAINING, SAMPLER, EXTERNAL = "weights", "sampler_weights", "external_weights"
NAME = re.compile(r"\w[\w.+=@:,-]{0,199}", re.ASCII)
"""The SDK puts a checkpoint's name into URLs as it is."""
OWN_FOLDER = re.compile(r"[0-9a-f]{32}")
LONGEST_TTL_S = 100 * 365 * 24 * 3600
Writer = Callable[[Path], Awaitable[None]]


class NotFoundError(UserError):
    """A request names something that the server does not have."""


@dataclass(frozen=True)
class Run:
    """What is known of an adapter in training. Each of its checkpoints has a copy."""

    id: str
    base_model: str
    rank: int
    attention: bool
    mlp: bool
    head: bool
    user_metadata: dict[str, str] | None = None


@dataclass
class Record:
    """What makes saved weights a checkpoint, which has a name and outlasts the server."""

    run: Run
    kind: str
    name: str
    user_metadata: dict[str, str] | None = None
    created: float = field(default_factory=time.time)
    expires: float | None = None

    @property
    def path(self) -> str:
        return f"tinker://{self.run.id}/{self.kind}/{self.name}"

    def expire_in(self, seconds: int | None) -> None:
        if seconds is not None and not (isinstance(seconds, int) and 0 < seconds <= LONGEST_TTL_S):
            raise UserError(f"ttl_seconds must be from 1 to {LONGEST_TTL_S}, or None for ever.")
        self.expires = None if seconds is None else time.time() + seconds


@dataclass(eq=False)
class Saved:
    """A folder of weights that never change."""

    folder: Path
    size: int
    users: int = 0
    """The requests that read it. It stays on disk until the last of them has ended."""
    is_deleted: bool = False

    @property
    def adapter(self) -> Path:
        return self.folder / "adapter"


class Store:
    """The saved weights of a server, within its limit on disk space."""

    def __init__(self, folder: Path, max_gb: float) -> None:
        self._folder = folder
        self._max_gb = max_gb
        self._used = 0
        self._checkpoints: dict[str, tuple[Record, Saved]] = {}
        folder.mkdir(mode=0o700, exist_ok=True)
        self._read()

    def checkpoints(self, run_id: str | None = None) -> list[tuple[Record, Saved]]:
        """Return those of one run, or all, with the newest first."""
        self.delete_expired()
        found = [one for one in self._checkpoints.values() if run_id in (None, one[0].run.id)]
        return sorted(found, key=lambda one: -one[0].created)

    def find(self, path: str) -> tuple[Record, Saved]:
        self.delete_expired()
        if path not in self._checkpoints:
            raise NotFoundError(
                f"This server has no checkpoint {path!r:.300}. It may have expired or been "
                "deleted. `tinker checkpoint list` shows those that it has."
            )
        return self._checkpoints[path]

    async def add_snapshot(self, write: Writer) -> Saved:
        """Let `write` fill a new folder, which lasts until it is deleted or the server stops."""
        self._require_room(1)
        saved = Saved(self._folder / uuid.uuid4().hex, 0)
        try:
            with _writing():
                saved.folder.mkdir()
                await write(saved.adapter)
                saved.size = _size_of(saved.folder)
            self._require_room(saved.size)
        except BaseException:
            shutil.rmtree(saved.folder, ignore_errors=True)
            raise
        self._used += saved.size
        return saved

    async def add_checkpoint(self, record: Record, write: Writer, overwrite: bool) -> Saved:
        """Let `write` fill a new folder. One that it replaces is deleted only after that."""
        self.delete_expired()
        if not NAME.fullmatch(record.name):
            raise UserError(
                f"A checkpoint cannot be named {record.name!r:.80}. Use up to 200 letters, digits "
                "and any of _.+=@:,- and begin with a letter or digit."
            )
        if record.path in self._checkpoints and not overwrite:
            also = ", or pass overwrite=True" if record.kind == TRAINING else ""
            raise UserError(f"{record.path} exists. Choose another name{also}.")
        saved = await self.add_snapshot(write)
        try:
            with _writing():
                await asyncio.to_thread(_sync_all, saved.folder)
            self.write_record(record, saved)
        except BaseException:
            self.discard(saved)
            raise
        self._publish(record, saved)
        return saved

    def write_record(self, record: Record, saved: Saved) -> None:
        with _writing():
            write_atomically(saved.folder / RECORD, record_text(RECORD_KIND, asdict(record), 2))

    def delete(self, path: str) -> None:
        _, saved = self._checkpoints[path]
        with _writing():
            (saved.folder / RECORD).unlink(missing_ok=True)
        del self._checkpoints[path]
        self.discard(saved)

    def delete_expired(self) -> None:
        now = time.time()
        for path, (record, _) in list(self._checkpoints.items()):
            if record.expires is not None and record.expires <= now:
                self.delete(path)

    def discard(self, saved: Saved) -> None:
        """Remove a folder as soon as no request reads it."""
        saved.is_deleted = True
        if not saved.users:
            self._used -= saved.size
            saved.size = 0
            shutil.rmtree(saved.folder, ignore_errors=True)

    def hold(self, saved: Saved) -> Callable[[], None]:
        """Keep a folder on disk until the returned function is called."""

        def release() -> None:
            saved.users -= 1
            if saved.is_deleted:
                self.discard(saved)

        saved.users += 1
        return release

    def _require_room(self, size: int) -> None:
        if self._used + size > self._max_gb * 1e9:
            raise UserError(
                f"Nothing was saved: the server's checkpoints would pass the {self._max_gb:g} GB "
                "of serve.max_disk_gb. Delete some with `tinker checkpoint delete`, or raise it."
            )

    def _publish(self, record: Record, saved: Saved) -> None:
        if record.path in self._checkpoints:
            self.delete(record.path)
        self._checkpoints[record.path] = record, saved

    def _read(self) -> None:
        found = []
        for folder in self._folder.iterdir():
            if not OWN_FOLDER.fullmatch(folder.name):
                continue
            if not (folder / RECORD).exists():
                shutil.rmtree(folder, ignore_errors=True)
                continue
            try:
                fields = read_record(RECORD_KIND, folder / RECORD)
                record = Record(Run(**fields.pop("run")), **fields)
                found.append((record, Saved(folder, _size_of(folder / "adapter"))))
            except (OSError, ValueError, KeyError, TypeError, UserError) as error:
                cause = one_line(first_line(error))
                log.warning("warning: The checkpoint in %s is left out: %s", folder, cause)
        # A crash during an overwrite leaves two with one path, and the newer replaces the older.
        for record, saved in sorted(found, key=lambda one: one[0].created):
            self._used += saved.size
            self._publish(record, saved)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The server cannot write to its folder ({error.strerror}). Free space there, and "
            "try again."
        ) from None


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder, folder.parent):
        sync(path)
