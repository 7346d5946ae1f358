"""Path conventions and file system checks that the driver and the workers share."""

import os
import re
import sysconfig
import tempfile
from pathlib import Path

TANDEM_ROOT = Path(__file__).resolve().parents[1]
"""The folder that holds Tandem's packages."""
ENVIRONMENT_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
"""A name becomes part of keys, of metrics and of paths."""
SHADOWABLE_PACKAGES = ("config", "reward", "rollout", "trainer", "workers")
"""Those of them whose names a user's own modules may have too."""
MODEL_FOLDER = Path("actor", "huggingface")
"""The folder of the Hugging Face model, relative to a checkpoint."""
DIGEST_MARK = "# tandem source digest: "
"""It begins a file of pickled functions. The rest of that line is their digest."""
SOURCE_MARK = "# tandem source: "
"""In a file of pickled functions, it begins the line that has their source, as JSON."""
# A Unix socket's path holds 107 bytes, and Ray adds about 70 to its temporary folder.
LONGEST_TEMP_FOLDER = 20


def is_users_file(file: Path) -> bool:
    """Return whether a file is no part of Python, of an installed package or of Tandem."""
    file = file.resolve()
    packages = (*SHADOWABLE_PACKAGES, "single_controller", "tandem", "tandem_internal")
    folders = [Path(sysconfig.get_path("stdlib")).resolve(), *map(TANDEM_ROOT.joinpath, packages)]
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    return not is_installed and not any(map(file.is_relative_to, folders))


def is_writable(folder: Path) -> bool:
    """Return whether a file can be created in `folder` or its nearest existing parent.

    Permission bits can mislead.
    """
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError:
        return False
    return True


def nearest_existing(folder: Path) -> Path:
    """Return `folder` if it exists, or else its nearest parent that does."""
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def short_temp_folder() -> str:
    """Create a temporary folder whose path is short enough for Ray's sockets."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return tempfile.mkdtemp(
        prefix="ray-", dir=parent if len(parent) <= LONGEST_TEMP_FOLDER else "/tmp"
    )


def temporary_path(target: Path) -> Path:
    """Return the path at which a file or folder is written until it is complete."""
    return target.with_name(f".{target.name}.partial")


def by_step(folder: Path, prefix: str = "global_step_", suffix: str = "") -> dict[int, Path]:
    """Return the entries of `folder` that are named after a step, by number and newest first."""
    matches = (
        (re.fullmatch(rf"{prefix}(\d+){suffix}", path.name), path)
        for path in folder.glob(f"{prefix}*")
    )
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))
