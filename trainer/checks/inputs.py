"""Load what a launch reads before it needs a device: the tokenizer and the data."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from config.errors import RunError, UserError, raise_problems, suggestion
from config.findings import Finding
from config.schema import ACTOR_ROLE, Config, DataConfig, RewardConfig
from reward.scorers import SCORERS, code, scorer_for
from rollout.tokenizer import Tokenizer
from trainer.algorithms.registry import roles_of
from trainer.console.findings import failures_of
from trainer.data.locations import find_files
from trainer.data.prompts import PromptSet
from trainer.data.splits import load_splits

SOURCES_SHOWN = 5


@dataclass
class Inputs:
    """The tokenizer, and the training and validation rows.

    What cannot be loaded is None, and has a failure.
    """

    tokenizer: Tokenizer | None = None
    splits: tuple[PromptSet, PromptSet] | None = None
    model_failures: list[Finding] = field(default_factory=list)
    data_failures: list[Finding] = field(default_factory=list)


def load_inputs(config: Config) -> Inputs:
    """Load as much as can be loaded, so that all problems can be reported at once.

    No weights are downloaded.
    """
    inputs = Inputs()
    try:
        inputs.tokenizer = roles_of(config)[ACTOR_ROLE].tokenizer()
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
    for name in ("train_files", "val_files"):
        for pattern in getattr(config, name):
            try:
                find_files(pattern, f"data.{name}")
            except UserError as error:
                yield from error.problems


def scorer_problems(config: RewardConfig, *prompt_sets: PromptSet) -> Iterator[str]:
    """Yield a problem for the first data sources that nothing can score, and count the rest."""
    if config.is_custom:
        return
    locations: dict[str, str] = {}
    for prompts in prompt_sets:
        for source, location in prompts.store.first_location_of_source.items():
            locations.setdefault(source, location)
    unusable = (None,) if config.code_execution.enable else (None, code.compute_score)
    unscored = [source for source in locations if scorer_for(source) in unusable]
    for source in unscored[:SOURCES_SHOWN]:
        if scorer_for(source):
            yield (
                f"{locations[source]}: the data_source {source!r:.100} cannot be scored. "
                f"{code.DISABLED_MESSAGE}"
            )
        else:
            yield (
                f"{locations[source]}: no built-in scorer serves the data_source {source!r:.100}."
                f"{suggestion(source[:100], SCORERS)} Set custom_reward_function.path to score it "
                "yourself."
            )
    if (rest := len(unscored) - SOURCES_SHOWN) > 0:
        yield (
            f"{rest:,} more data source(s) cannot be scored. If data.reward_fn_key names the wrong "
            "column, change it."
        )
