"""Train with PPO, GRPO or one of their relatives."""

import logging

import yaml

from config.caches import use_writable_caches
from config.launch_line import Parser
from config.load import load_jobs
from config.show import help_text, shareable
from trainer.checks.report import heed
from trainer.checks.settings import remarks, setting_problems
from trainer.cli import run

log = logging.getLogger("tandem")


def main(arguments: list[str]) -> None:
    parser = Parser("python -m trainer.main_ppo", __doc__)
    parser.add_argument("-c", "--cfg", choices=["job", "all"], help="print the settings as YAML, and do not train")
    parser.add_argument("--resolve", action="store_true", help="accepted with --cfg, which always resolves")
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        print(parser.format_help(), help_text(), sep="\n")
        return
    if options.cfg:
        print(yaml.safe_dump_all(map(shareable, load_jobs(options, lambda _: ())), sort_keys=False), end="")
        return
    jobs = load_jobs(options, setting_problems)
    for line in dict.fromkeys(line for config in jobs for line in remarks(config)):
        log.warning("note: %s", line)
    if accepted := jobs[0].accepted:
        log.info(
            "note: %d key(s) cannot matter here; `python -m trainer.doctor --only config` says why.", len(accepted)
        )
    heed(use_writable_caches())
    # Imported only now, so that a mistake in the launch line is reported before torch has loaded.
    from trainer.launch import launch

    for config in jobs:
        launch(config)


if __name__ == "__main__":
    run(main)
