"""What the processes behind the package `tandem` share."""

import os
import time
import traceback

from config.errors import RunError, TemporaryError, UserError, printable


def failure(error: BaseException) -> tuple[str, str]:
    """Return an error's kind and message, from which the caller raises one of its own."""
    if isinstance(error, UserError):
        return "user", printable(str(error))
    if isinstance(error, RunError):
        return "temporary" if isinstance(error, TemporaryError) else "run", printable(str(error))
    return "run", printable("".join(traceback.format_exception(error)))


def new_folder(name: str) -> str:
    return f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
