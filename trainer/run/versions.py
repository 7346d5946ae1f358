"""Find the git commits and the packages' versions that a run starts with."""

import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tandem_internal.paths import TANDEM_ROOT
from trainer.storage.provenance import TANDEM, USER, Commit

GIT_TIMEOUT_S = 10


def commits(files: Iterable[Path]) -> dict[str, Commit]:
    """Return the commits of Tandem, and of the first of these files that is in a repository.

    Without such a file, the user's repository is that of the working directory.
    """
    folders = (folder for file in (*files, Path("here")) for folder in file.resolve().parents)
    root = next(filter(_is_repository, folders), None)
    found = {TANDEM: _tandem_commit()}
    if root:
        found[USER] = found[TANDEM] if root == TANDEM_ROOT else _commit_of(root)
    return {name: commit for name, commit in found.items() if commit}


@cache
def packages() -> dict[str, str]:
    """Return the version of Python and of each installed package."""
    versions: dict[str, str] = {}
    # The folders' names say as much as their metadata, which takes far longer to read.
    for folder in sys.path:
        for entry in Path(folder).glob("*.dist-info"):
            name, _, version = entry.stem.partition("-")
            versions.setdefault(name.lower().replace("_", "-"), version)
    return {"python": platform.python_version()} | dict(sorted(versions.items()))


@cache
def _tandem_commit() -> Commit | None:
    # An installed Tandem may lie within the user's repository, whose commit is not its own.
    return _commit_of(TANDEM_ROOT) if _is_repository(TANDEM_ROOT) else None


def _is_repository(folder: Path) -> bool:
    return (folder / ".git").exists()


def _commit_of(root: Path) -> Commit | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(
            command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=GIT_TIMEOUT_S
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    head = re.search(rb"^# branch\.oid (\w+)$", status, re.MULTILINE)
    is_dirty = any(not line.startswith(b"#") for line in status.splitlines())
    return Commit(head[1].decode(), is_dirty) if head else None
