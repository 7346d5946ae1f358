"""Score a model on validation rows, with only the engine loaded unless a reward model needs more.

It takes the overrides of a launch.

Name the model with actor_rollout_ref.model.path, which may be a run folder, and the rows with
data.val_files. actor_rollout_ref.rollout.val_kwargs has the samples per prompt (n) and their
temperature.
"""

import time
from collections.abc import Iterator
from pathlib import Path

from config.checks.environments import in_each_environment
from config.command_line import Parser
from config.load import load_jobs
from config.output_filter import filtered_output
from config.schema import ROLLOUT, Config
from trainer.checks.settings import setting_problems
from trainer.cli import run
from trainer.console.bars import bar
from trainer.console.findings import report_findings
from workers.runtime.caches import use_writable_caches


def main(arguments: list[str]) -> None:
    parser = Parser("python -m trainer.evaluate", __doc__)
    parser.add_argument(
        "--out", type=Path, help="the folder for the results; by default a new one under runs"
    )
    parser.add_argument(
        "--right-from",
        type=float,
        default=0.5,
        metavar="SCORE",
        help="the acc, or else score, that counts as right",
    )
    options = parser.parse_intermixed_args(arguments)
    options.overrides += ["trainer.val_only=true", "trainer.replay_episodes=[]"]
    jobs = load_jobs(options, _problems)
    report_findings(use_writable_caches())
    with bar("loading libraries"):
        from trainer.run.evaluation import evaluate

    out = options.out or Path("runs", time.strftime("evaluation-%Y%m%d-%H%M%S"))
    is_sweep = len(jobs) > 1
    with filtered_output():
        for number, config in enumerate(jobs):
            evaluate(config, out / str(number) if is_sweep else out, options.right_from, is_sweep)


def _problems(config: Config) -> Iterator[str]:
    yield from setting_problems(config)
    yield from in_each_environment(config, _sampling_problems)


def _sampling_problems(config: Config) -> Iterator[str]:
    sampling, key = config.rollout.val_kwargs, f"{ROLLOUT}.val_kwargs"
    if sampling.n > 1 and not sampling.temperature:
        yield (
            f"The {sampling.n} samples of {key}.n are greedy, and would be the same. Set "
            f"{key}.temperature above 0."
        )


if __name__ == "__main__":
    run(main)
