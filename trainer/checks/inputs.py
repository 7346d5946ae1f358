"""Load what a launch reads before it needs a device: the tokenizer and the data."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import filterfalse

from config.errors import RunError, UserError, raise_problems, suggestion
from config.findings import Finding
from config.schema import ACTOR_ROLE, Config, DataConfig, RewardConfig
from config.schema.library_tasks import LibraryTasks
from reward.client import RewardClient
from reward.scorers import SCORERS, code, scorer_for
from rollout.tokenizer import Tokenizer
from trainer.algorithms.registry import roles_of
from trainer.console.findings import failures_of
from trainer.data.locations import find_files
from trainer.data.prompts import PromptSet
from trainer.data.splits import load_splits

SOURCES_SHOWN = 5
RewardClients = dict[str, RewardClient]
"""The processes that score each environment's episodes, by its name."""


@dataclass
class Inputs:
    """The tokenizer, and each environment's training and validation rows.

    What cannot be loaded is missing, and has a failure.
    """

    tokenizer: Tokenizer | None = None
    splits: dict[str, tuple[PromptSet, PromptSet]] = field(default_factory=dict)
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
    for name, own in config.by_environment.items():
        try:
            raise_problems(_file_problems(own.data))
            if inputs.tokenizer:
                inputs.splits[name] = load_splits(own, inputs.tokenizer, config)
        except (UserError, RunError) as error:
            inputs.data_failures += about(own, failures_of("data", error))
    return inputs


def about(environment: Config, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Yield the findings with the name of the environment that they concern."""
    return (replace(one, text=environment.membership.about(one.text)) for one in findings)


@contextmanager
def start_reward_clients(config: Config) -> Iterator[RewardClients]:
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(RewardClient(own.reward, idle=config.supervised))
            for name, own in config.by_environment.items()
        }


def _file_problems(config: DataConfig) -> Iterator[str]:
    if config.custom_cls.path:
        return
    for name in ("train_files", "val_files"):
        for pattern in filterfalse(LibraryTasks.of, getattr(config, name)):
            try:
                find_files(pattern, f"data.{name}")
            except UserError as error:
                yield from error.problems


def scorer_problems(config: RewardConfig, *prompt_sets: PromptSet) -> Iterator[str]:
    """Yield a problem for the first data sources that nothing can score, and count the rest."""
    if config.is_custom or config.judge_replaces_rule:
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
