"""Let `breakpoint()` in the driver's process have the terminal."""

import os
import sys
from typing import Any

from config.errors import UserError
from trainer.console.bars import hide_bars


def stop_on_the_terminal() -> None:
    """Progress bars would draw over the prompt. A debugger that PYTHONBREAKPOINT names is left alone."""
    chosen = os.environ.get("PYTHONBREAKPOINT", "")
    is_inherited = chosen.startswith("ray.") and "RAY_DEBUG" not in os.environ  # As under `ray job submit`.
    if (not chosen or is_inherited) and sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _start_pdb


def _start_pdb(*_: Any, **__: Any) -> None:
    import pdb

    caller = sys._getframe(1)
    if not sys.stdin.isatty():
        raise UserError(
            f"breakpoint() in {caller.f_code.co_filename}, line {caller.f_lineno}, has no terminal to stop on. Start "
            "the command in one, with trainer.launcher=local. PYTHONBREAKPOINT=0 passes over it."
        )
    hide_bars()
    pdb.Pdb(nosigint=True).set_trace(caller)
