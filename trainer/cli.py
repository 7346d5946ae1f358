"""The `tandem` command, and how every entry point reports its end."""

import bdb
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from config.errors import RunError, TemporaryError, UserError, printable
from config.system.machine import collect_garbage_less_often

COMMANDS = {
    "ppo": ("main_ppo", "train with PPO, GRPO or a relative"),
    "sft": ("main_sft", "fine-tune on demonstrations"),
    "doctor": ("doctor", "check a launch, or the installation"),
    "prepare": ("prepare", "build a data set"),
    "evaluate": ("evaluate", "measure a model's accuracy and pass@k"),
    "report": ("report", "show runs as one HTML file"),
    "export": ("export", "turn a checkpoint into a Hugging Face folder"),
    "slurm": ("slurm", "train on the nodes of a Slurm job"),
}
"""Each with its module under `trainer`."""
# These libraries write colours and bars even into a file.
NO_CONTROL_CODES = {"RAY_COLOR_PREFIX": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class _PlainText(logging.StreamHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # Progress bars replace it, to keep lines above them.
        super().emit(record)


def run(entry: Callable[[list[str]], None], arguments: list[str] | None = None) -> NoReturn:
    """Exits with 1 if the run failed, 2 for a mistake of the user's, 75 to start again, and 130 after Ctrl-C."""
    log = logging.getLogger("tandem")
    log.addHandler(_PlainText())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Under `python -m`, the working directory leads the path. A user's json.py or datasets.py is not a library's.
    sys.path[:] = sorted(sys.path, key=lambda folder: folder in ("", os.getcwd()))  # noqa: PTH109
    signal.signal(signal.SIGINT, _interrupt_once)
    collect_garbage_less_often()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job may have an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    for name, value in () if sys.stderr.isatty() else NO_CONTROL_CODES.items():
        os.environ.setdefault(name, value)
    try:
        entry(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        for problem in error.problems:
            print(printable(f"error: {problem}"), file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL if isinstance(error, TemporaryError) else 1)
    except (KeyboardInterrupt, bdb.BdbQuit):
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    sys.exit(0)


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C would cut the clean-up short and leave processes behind."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    command, *arguments = sys.argv[1:] or [""]
    if command not in COMMANDS:
        asked = command in ("-h", "--help")
        usage = [f"  {name:10}{purpose}" for name, (_, purpose) in COMMANDS.items()]
        print("usage: tandem COMMAND [--help] ...", *usage, sep="\n", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    run(importlib.import_module(f"trainer.{COMMANDS[command][0]}").main, arguments)
