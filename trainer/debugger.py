"""Let `breakpoint()` in the driver's process have the terminal."""

import os
import sys
from typing import Any

from trainer.bars import hide_bars


def stop_on_the_terminal() -> None:
    """Progress bars would draw over the prompt. A debugger that PYTHONBREAKPOINT names is left alone."""
    if "PYTHONBREAKPOINT" not in os.environ and sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _start_pdb


def _start_pdb(*_: Any, **__: Any) -> None:
    import pdb

    hide_bars()
    pdb.Pdb(nosigint=True).set_trace(sys._getframe(1))
