"""The `tandem` command, and the logging and exit statuses that all commands share."""

import bdb
import importlib
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from config.errors import RunError, TemporaryError, UserError, indented, printable
from config.log import log
from tandem_internal.machine import collect_garbage_less_often

COMMANDS = {
    "ppo": ("main_ppo", "train with PPO, GRPO or a relative"),
    "sft": ("main_sft", "fine-tune on demonstrations"),
    "dpo": ("main_dpo", "learn from preferences with DPO or a relative"),
    "rm": ("main_rm", "train a reward model"),
    "serve": ("serve", "serve a model to Tinker's SDK, to train and to sample"),
    "doctor": ("doctor", "check a launch, or the installation"),
    "prepare": ("prepare", "build a data set"),
    "evaluate": ("evaluate", "measure a model's accuracy and pass@k"),
    "report": ("report", "show runs in a browser, or as one HTML file"),
    "episodes": ("list_episodes", "write a run's episodes as a table, or as rows to train on"),
    "export": ("export", "turn a checkpoint into a Hugging Face folder"),
    "slurm": ("slurm", "train on the nodes of a Slurm job"),
}
"""For each command, its module under `trainer` and its line in the usage text."""
# These libraries write colours and bars even into a file.
NO_CONTROL_CODES = {"RAY_COLOR_PREFIX": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class _PlainTextHandler(logging.StreamHandler):
    """A logging handler that writes to the current stderr, without control characters."""

    def format(self, record: logging.LogRecord) -> str:
        # A warning may quote what a model or a data file has written.
        harmless = indented if record.levelno >= logging.WARNING else printable
        return harmless(super().format(record))

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # Progress bars replace it, to keep lines above them.
        super().emit(record)


def run(entry: Callable[[list[str]], None], arguments: list[str] | None = None) -> NoReturn:
    """Run a command's `main`, print its errors without a traceback, and exit.

    The status is 1 if the run failed, 2 for a user's mistake, 75 if starting again will resume, and
    130 after Ctrl-C.
    """
    log.addHandler(_PlainTextHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # `python -m` puts the working directory first, where a user's json.py or datasets.py would
    # shadow a library.
    sys.path[:] = sorted(sys.path, key=lambda folder: folder in ("", os.getcwd()))  # noqa: PTH109
    signal.signal(signal.SIGINT, _interrupt_once)
    collect_garbage_less_often()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job may have an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        for name, value in NO_CONTROL_CODES.items():
            os.environ.setdefault(name, value)
    try:
        entry(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        for problem in error.problems:
            print(indented(f"error: {problem}"), file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        print(indented(f"error: {error}"), file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL if isinstance(error, TemporaryError) else 1)
    except (KeyboardInterrupt, bdb.BdbQuit):
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
    sys.exit(0)


def _interrupt_once(*_: object) -> None:
    """Handle the first Ctrl-C. Later ones would cut the clean-up short, and are ignored."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    """Run the command that the first argument of `tandem` names."""
    command, *arguments = sys.argv[1:] or [""]
    if command not in COMMANDS:
        wants_help = command in ("-h", "--help")
        usage = [f"  {name:10}{purpose}" for name, (_, purpose) in COMMANDS.items()]
        print(
            "usage: tandem COMMAND [--help] ...",
            *usage,
            sep="\n",
            file=sys.stdout if wants_help else sys.stderr,
        )
        sys.exit(0 if wants_help else 2)
    run(importlib.import_module(f"trainer.{COMMANDS[command][0]}").main, arguments)
