"""Check a launch without starting it. Give it the launch's own overrides."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from config.errors import UserError, printable, refuse
from config.launch_line import Parser
from config.load import load_jobs
from config.schema import MODEL, Config
from trainer.checks.settings import remarks, setting_problems
from trainer.cli import run

PERCENTILES = (50, 90, 99, 100)


def main(arguments: list[str]) -> None:
    parser = Parser("python -m trainer.doctor", __doc__)
    parser.add_argument("--only", choices=["config", "data"], help="check just the launch line, or just the data")
    parser.add_argument("--entry", choices=["ppo", "sft"], default="ppo", help="the trainer that the line is for")
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        print(parser.format_help())
        return
    if options.entry == "sft":
        raise UserError("--entry sft asks for supervised fine-tuning, which Tandem does not offer.")
    for config in load_jobs(options, setting_problems):
        for name, report in (("config", config_report), ("data", data_report)):
            for line in report(config) if options.only in (name, None) else ():
                print(printable(line))


def config_report(config: Config) -> Iterator[str]:
    by_reason = defaultdict(list)
    for key, reason in config.accepted.items():
        by_reason[reason].append(key)
    yield from (
        f"translated: {spelt} is now {key}."
        for key, spelt in config.given.items()
        if key != spelt and spelt not in config.accepted
    )
    yield from (f"accepted: {', '.join(keys)} cannot matter, since {reason}." for reason, keys in by_reason.items())
    yield from (f"note: {remark}" for remark in remarks(config))
    yield "The launch line has no problem."


def data_report(config: Config) -> Iterator[str]:
    from rollout.model_files import model_folder
    from rollout.tokenizer import Tokenizer
    from trainer.checks.inputs import scorer_problems
    from trainer.data.prompts import load_prompts

    tokenizer = Tokenizer(model_folder(config.model.path, f"{MODEL}.path", weights=False), config.model)
    splits = load_prompts(config, tokenizer)
    for prompts in filter(len, splits):
        yield from prompts.summary()
        lengths = prompts.sampled_lengths()
        figures = np.percentile(lengths, PERCENTILES, method="higher")
        listed = ", ".join(f"{percent}% within {tokens}" for percent, tokens in zip(PERCENTILES, figures, strict=True))
        yield f"{prompts.split}: prompt tokens, of {len(lengths):,} rows: {listed}."
        [first] = prompts.encode([prompts[0]])
        yield f"{prompts.split}: the first prompt, {prompts[0].place}, as the model will see it ({len(first)} tokens):"
        yield from (f"  | {line}" for line in tokenizer.backend.decode(first).split("\n"))
    refuse(scorer_problems(config, *splits))


if __name__ == "__main__":
    run(main)
