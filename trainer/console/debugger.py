"""Make `breakpoint()` usable in the driver's process."""

import os
import sys
from typing import Any

from config.errors import UserError
from trainer.console.bars import hide_bars


def install_breakpoint_hook() -> None:
    """Make `breakpoint()` hide the bars and start pdb, unless PYTHONBREAKPOINT names a debugger."""
    debugger = os.environ.get("PYTHONBREAKPOINT", "")
    # `ray job submit` sets it.
    is_inherited = debugger.startswith("ray.") and "RAY_DEBUG" not in os.environ
    if (not debugger or is_inherited) and sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _start_pdb


def _start_pdb(*_: Any, **__: Any) -> None:
    import pdb

    caller = sys._getframe(1)
    if not sys.stdin.isatty():
        raise UserError(
            f"breakpoint() in {caller.f_code.co_filename}, line {caller.f_lineno}, has no terminal "
            "to stop on. Start the command in one, with trainer.launcher=local. PYTHONBREAKPOINT=0 "
            "skips it."
        )
    hide_bars()
    pdb.Pdb(nosigint=True).set_trace(caller)
