"""Serve a model to Tinker's SDK, for training LoRA adapters and sampling from them."""

import importlib.util
import shlex
import socket

from config.checks.sessions import session_problems
from config.command_line import Parser
from config.commands import SESSIONS
from config.errors import UserError
from config.load import load_jobs
from config.log import log
from config.output_filter import filtered_output
from config.schema import MODEL, Config
from config.show import help_text
from trainer.console.bars import bar
from trainer.console.findings import report_findings
from trainer.serve.access import KEY_VARIABLE, Key, is_private, listen, url_of
from trainer.serve.folder import locked
from trainer.serve.store import Store
from trainer.storage.job_paths import with_persistent_paths
from workers.runtime.caches import use_writable_caches

EXTRA = ("tinker", "pyrage")


def main(arguments: list[str]) -> None:
    config = with_persistent_paths(config_of(arguments))
    if missing := [name for name in EXTRA if not importlib.util.find_spec(name)]:
        raise UserError(f"`tandem serve` needs {' and '.join(missing)}. Install the extra `serve`.")
    folder = config.trainer.run_folder
    with listen(config.serve) as listener, locked(folder):
        key = Key(folder, is_private(listener))
        store = Store(folder / "checkpoints", config.serve.max_disk_gb)
        report_findings(use_writable_caches())
        # These imports come only now, so that a mistake is reported before torch has loaded.
        with bar("loading libraries"):
            from trainer.serve.offer import Offer
            from trainer.serve.server import serving
            from trainer.session.start import open_session

        with (
            filtered_output(),
            open_session(config) as session,
            serving(session, store, key, listener),
        ):
            _announce(Offer.of(session).name, listener, key)
            session.run()


def config_of(arguments: list[str]) -> Config:
    parser = Parser(
        "python -m trainer.serve",
        __doc__,
        "serve",
        list_settings=lambda: help_text(SESSIONS["serve"].settings()),
    )
    options = parser.parse_intermixed_args(arguments)
    if options.multirun:
        raise UserError("A server has one model and one port. Leave out --multirun.")
    [config] = load_jobs(options, session_problems)
    # The memory plan counts an adapter of this rank.
    return config.with_values({f"{MODEL}.lora_rank": config.session.max_rank or 1})


def _announce(model_name: str, listener: socket.socket, key: Key) -> None:
    lines = [f"Serving {model_name}. In a client's shell:"]
    lines.append(f"  export TINKER_BASE_URL={url_of(listener)}")
    if key.file:
        lines.append(f"  export {KEY_VARIABLE}=$(cat {shlex.quote(str(key.file))})")
    else:
        lines.append(f"  and set {KEY_VARIABLE} as it is set here.")
    log.info("%s", "\n".join(lines))
    if not is_private(listener):
        log.warning(
            "warning: Other machines can connect, and HTTP does not encrypt the key or the data. "
            "Outside a network that you trust, use an SSH tunnel or a proxy with TLS."
        )
