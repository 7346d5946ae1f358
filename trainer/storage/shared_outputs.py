"""Keep runs apart that name the same place for an output, as a fork and its parent do.

A hidden file beside the output names the run that owns it. Any other run writes under a name of its
own.
"""

import fcntl
import itertools
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from config.errors import UserError
from config.log import log
from tandem_internal.paths import by_step
from trainer.storage.upgrade import read_record, record_text

LOCK, OWNER = ".lock", ".tandem_run"


@dataclass(frozen=True)
class Owner:
    """A run that writes to a place which others may name too."""

    run_id: str
    folder: Path

    @staticmethod
    def read(marker: Path) -> "Owner | None":
        with suppress(OSError, ValueError, KeyError, TypeError, UserError):
            record = read_record("owner", marker)
            return Owner(str(record["run_id"]), Path(record["folder"]))
        return None

    @property
    def name(self) -> str:
        """The run's id as part of a file's name.

        A variable or a checkpoint may have given any text.
        """
        return re.sub(r"[^\w-]", "_", self.run_id)[:64]

    def claim(self, marker: Path, is_empty: bool) -> bool:
        """Become the owner of an output, and return whether that was possible."""
        if earlier := Owner.read(marker):
            is_own = earlier.run_id == self.run_id or earlier.folder == self.folder
            if not is_own and (not is_empty or earlier._is_running()):
                return False
            marker.unlink(missing_ok=True)
        elif not is_empty:
            return False
        marker.parent.mkdir(parents=True, exist_ok=True)
        try:
            with marker.open("x") as file:
                file.write(
                    record_text("owner", {"run_id": self.run_id, "folder": str(self.folder)})
                )
        except FileExistsError:  # Another job of a sweep has been quicker.
            return False
        return True

    def _is_running(self) -> bool:
        try:
            with (self.folder / LOCK).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


def own_folder(named: Path, run: Owner, is_empty: bool) -> Path:
    """Return the folder that the user has named or, if it is another run's, a subfolder of it."""
    subfolder = named / f"run_{run.name}"
    if not subfolder.exists() and run.claim(named / OWNER, is_empty):
        return named
    log.warning("note: %s belongs to another run, so this one writes to %s", named, subfolder)
    return subfolder


def own_dump_folder(named: Path, run: Owner, last_step: int) -> Path:
    """Return the folder for a run's dumps, and move those after `last_step` aside."""
    # If the owner cannot be told, the subfolder is the safe place.
    folder = named / f"run_{run.name}"
    try:
        folder = own_folder(named, run, is_empty=not by_step(named, "", ".jsonl"))
        dumps = by_step(folder, "", ".jsonl")
        if later := [file for step, file in dumps.items() if step > last_step]:
            attempt = new_attempt_folder(folder)
            for file in later:
                file.rename(attempt / file.name)
            log.info("%d earlier file(s) of %s are now in %s", len(later), folder, attempt)
    except OSError as error:
        log.warning("warning: %s cannot be written (%s). Training goes on.", named, error.strerror)
    return folder


def find_dump_folder(named: Path, run: Owner) -> Path | None:
    """Return the folder that `own_dump_folder` has chosen, or None if it is not the run's."""
    if (subfolder := named / f"run_{run.name}").is_dir():
        return subfolder
    owner = Owner.read(named / OWNER)
    return named if owner and owner.run_id == run.run_id else None


def new_attempt_folder(parent: Path) -> Path:
    """Create the next `attempt_<K>`, which takes what a new start would replace."""
    candidates = (parent / f"attempt_{number}" for number in itertools.count(1))
    attempt = next(path for path in candidates if not path.exists())
    attempt.mkdir()
    return attempt
