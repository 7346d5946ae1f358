"""What the training commands share: from a command line to its runs."""

import os
from collections.abc import Callable

import yaml

from config.command_line import Parser
from config.commands import COMMANDS
from config.errors import UserError
from config.load import load_jobs
from config.log import log
from config.output_filter import filtered_output
from config.schema import Config
from config.show import help_text, without_secrets
from trainer.checks.settings import setting_notes, setting_problems
from trainer.cluster.stop_signals import StopSignals
from trainer.console.bars import bar
from trainer.console.debugger import install_breakpoint_hook
from trainer.console.findings import report_findings
from workers.runtime.caches import use_writable_caches


def train(
    entry: str,
    description: str,
    arguments: list[str],
    adjusted: Callable[[Config], Config] = lambda config: config,
) -> list[Config]:
    """Run the command `entry`, and return the configs of its jobs."""
    command = COMMANDS[entry]
    parser = Parser(
        f"python -m trainer.main_{entry}",
        description,
        entry,
        list_settings=lambda: help_text(command.settings()),
    )
    parser.add_argument(
        "-c", "--cfg", choices=["job", "all"], help="print the settings as YAML, and do not train"
    )
    parser.add_argument(
        "--resolve", action="store_true", help="accepted with --cfg, which always resolves"
    )
    options = parser.parse_intermixed_args(arguments)
    if options.cfg:
        trees = map(without_secrets, load_jobs(options, lambda _: ()))
        print(yaml.safe_dump_all(map(command.own_part, trees), sort_keys=False), end="")
        return []
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError(
            f"Tandem starts its own workers, so it cannot run under torchrun. Run `{parser.prog}` "
            "once, with trainer.n_gpus_per_node and trainer.nnodes."
        )
    jobs = list(map(adjusted, load_jobs(options, setting_problems)))
    for note in dict.fromkeys(note for config in jobs for note in setting_notes(config)):
        log.warning("note: %s", note)
    if accepted := jobs[0].accepted:
        log.info(
            "note: %d key(s) cannot matter here; `python -m trainer.doctor --only config%s` says "
            "why.",
            len(accepted),
            f" --entry {entry}" if command.is_supervised else "",
        )
    report_findings(use_writable_caches())
    install_breakpoint_hook()
    # The import comes only now, so that a mistake in the overrides is reported before torch has
    # loaded.
    stop = StopSignals()
    with stop.handled(), stop.deferred(), bar("loading libraries"):
        from trainer.run.launch import launch

    stop.check()
    with filtered_output():
        for config in jobs:
            launch(config)
    return jobs
