"""The process behind a call of the package `tandem`.

It runs a command, and tells the caller how that went.
"""

import functools
import importlib
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from config.commands import COMMANDS as TRAINING_COMMANDS
from config.errors import UserError
from config.schema import Config
from tandem_internal.channel import Channel
from tandem_internal.keeper import PR_SET_PDEATHSIG, prctl
from tandem_internal.paths import by_step
from tandem_internal.step import Step
from trainer.cli import COMMANDS, run
from trainer.monitoring.callbacks import register_callback
from trainer.monitoring.loggers import ConsoleLogger
from trainer.python_outcomes import failure, new_folder
from trainer.run.command import train
from trainer.storage.job_paths import with_persistent_paths
from trainer.storage.run_folder import RunFolder

CALLBACK = "python"
REFUSED_FLAGS = ("-m", "--multirun", "-h", "--help", "-c", "--cfg")
FOLDER_KEYS = ("trainer.default_local_dir", "trainer.experiment_name")


def serve(caller: Channel) -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGTERM)  # If the caller dies, the run saves and stops.
    ConsoleLogger.is_compact = True
    run(functools.partial(_answer, caller), [])


def _answer(caller: Channel, _: list[str]) -> None:
    command, arguments, has_callbacks = caller.receive()
    outcome: tuple[str, Any]
    try:
        outcome = "done", _run(caller, command, arguments, has_callbacks)
    except Exception as error:
        outcome = failure(error)
    with suppress(OSError):
        caller.send(outcome)


def _run(
    caller: Channel, command: str, arguments: list[str], has_callbacks: bool
) -> dict[str, Any]:
    if any(argument.partition("=")[0] in REFUSED_FLAGS for argument in arguments):
        raise UserError(
            "A call makes one run, so its settings take no flag but --config-name and "
            "--config-path."
        )
    if command == "evaluate" and not any(argument.startswith("--out") for argument in arguments):
        arguments = [*arguments, f"--out={new_folder('evaluation')}"]
    if command not in TRAINING_COMMANDS:
        importlib.import_module(f"trainer.{COMMANDS[command][0]}").main(arguments)
        outs = [one.removeprefix("--out=") for one in arguments if one.startswith("--out=")]
        return {"folder": Path(outs[-1] if outs else "").expanduser().absolute()}
    register_callback(CALLBACK)(functools.partial(_ask_caller, caller))

    def adjusted(config: Config) -> Config:
        values: dict[str, Any] = (
            {"trainer.callbacks": [*config.trainer.callbacks, CALLBACK]} if has_callbacks else {}
        )
        # Otherwise a second experiment would find the first one finished.
        if not config.given.keys() & FOLDER_KEYS:
            values["trainer.default_local_dir"] = new_folder(command)
        return config.with_values(values)

    [config] = train(command, "", arguments, adjusted)
    folder = RunFolder(with_persistent_paths(config))
    models = [
        model for step in sorted(by_step(folder.path)) if (model := folder.model_at(step)).exists()
    ]
    return {"folder": folder.path, "model_path": models[-1] if models else None}


def _ask_caller(caller: Channel, step: Step) -> None:
    """Let the caller's process run its callbacks on this step.

    The episodes are sent only if it asks for them.
    """
    try:
        caller.send(("step", (step.number, step.metrics)))
        while (answer := caller.receive()) == "episodes":
            caller.send(step.episodes)
    except OSError:  # The caller has died.
        step.stop()
        return
    metrics, wants_save, wants_stop = answer
    step.metrics |= metrics
    step.wants_save |= wants_save
    step.wants_stop |= wants_stop
