"""Load what a launch reads before it needs a device: the tokenizer and the data."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from config.errors import RunError, UserError, raise_problems, suggestion
from config.findings import Finding
from config.schema import Config, DataConfig, RewardConfig
from reward.scorers import SCORERS, code, scorer_for
from rollout.tokenizer import Tokenizer
from trainer.algorithms.choice import roles_of
from trainer.console.findings import failures_of
from trainer.data.locations import find_files
from trainer.data.prompts import PromptSet
from trainer.data.splits import load_splits


@dataclass
class Inputs:
    """The tokenizer, and the training and validation rows. What cannot be loaded is None, and has a failure."""

    tokenizer: Tokenizer | None = None
    splits: tuple[PromptSet, PromptSet] | None = None
    model_failures: list[Finding] = field(default_factory=list)
    data_failures: list[Finding] = field(default_factory=list)


def load_inputs(config: Config) -> Inputs:
    """Load as much as can be loaded, so that all problems can be reported at once. No weights are downloaded."""
    inputs = Inputs()
    try:
        inputs.tokenizer = roles_of(config)["actor"].tokenizer()
    except (UserError, RunError) as error:
        inputs.model_failures = failures_of("model", error)
    try:
        raise_problems(_file_problems(config.data))
        inputs.splits = load_splits(config, inputs.tokenizer) if inputs.tokenizer else None
    except (UserError, RunError) as error:
        inputs.data_failures = failures_of("data", error)
    return inputs


def _file_problems(config: DataConfig) -> Iterator[str]:
    if config.custom_cls.path:
        return
    for key, patterns in (("data.train_files", config.train_files), ("data.val_files", config.val_files)):
        try:
            find_files(patterns, key)
        except UserError as error:
            yield from error.problems


def scorer_problems(config: RewardConfig, *prompt_sets: PromptSet) -> Iterator[str]:
    """Yield a problem for each data source that nothing can score."""
    if config.is_custom:
        return
    for prompts in prompt_sets:
        for data_source, location in prompts.store.first_location_of_source.items():
            if not (scorer := scorer_for(data_source)):
                yield (
                    f"{location}: no built-in scorer serves the data_source {data_source!r}."
                    f"{suggestion(data_source, SCORERS)} Set custom_reward_function.path to score it yourself."
                )
            elif scorer is code.compute_score and not config.code_execution.enable:
                yield f"{location}: the data_source {data_source!r} cannot be scored. {code.DISABLED_MESSAGE}"
