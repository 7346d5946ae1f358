"""The folder of a session's saved policy: files of transformers or peft, and a record of them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from config.errors import UserError, first_line
from tandem_internal.paths import temporary_path
from trainer.storage.atomic import sync
from trainer.storage.upgrade import read_record, record_text

RECORD = "tandem_policy.json"


@contextmanager
def saving_policy(folder: Path, with_optimizer: bool) -> Iterator[Path]:
    """Give a path to create a folder at, which takes the place of `folder` unless the block raises.

    Only an earlier policy is replaced. What others have put into its folder stays.
    """
    try:
        if folder.exists() and not (folder / RECORD).is_file() and any(folder.iterdir()):
            raise UserError(f"{folder} holds something other than a saved policy. Name a new one.")
        partial = temporary_path(folder)
        shutil.rmtree(partial, ignore_errors=True)
        try:
            yield partial
            entries = sorted({RECORD, *(path.name for path in partial.iterdir())})
            record = {"has_optimizer": with_optimizer, "entries": entries}
            (partial / RECORD).write_text(record_text("policy", record))
            # Weights alone are saved at every step to sample from, and cannot wait for the disk.
            for path in partial.rglob("*") if with_optimizer else ():
                sync(path)
            _put_in_place(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{folder} cannot be written ({first_line(error)}).") from None


def _put_in_place(complete: Path, folder: Path) -> None:
    earlier = folder.with_name(f".{folder.name}.earlier")
    foreign = set()
    if (folder / RECORD).exists():
        own = read_record("policy", folder / RECORD)["entries"]
        foreign = {path.name for path in folder.iterdir()}.difference(own)
    if folder.exists():
        shutil.rmtree(earlier, ignore_errors=True)
        folder.rename(earlier)
    complete.rename(folder)
    for name in foreign:
        if not (folder / name).exists():
            (earlier / name).rename(folder / name)
    shutil.rmtree(earlier, ignore_errors=True)


def require_loadable(folder: Path, with_optimizer: bool) -> None:
    """Raise `UserError` unless this release reads the folder, and it has what is asked for.

    A folder that transformers or peft has written has no record, and only weights.
    """
    try:
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}. Name one that `save` has written.")
        file = folder / RECORD
        has_optimizer = file.exists() and read_record("policy", file)["has_optimizer"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is damaged ({first_line(error)}). Copy it again.") from None
    if with_optimizer and not has_optimizer:
        raise UserError(f"{folder} has no optimizer state. Load only its weights.")
