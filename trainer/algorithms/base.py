"""What a run asks of an algorithm.

In each step the loop takes a batch from the algorithm's `source`, and has it `prepare` that batch
and `learn` from it. A replay calls only `learn`, on batches that were saved after `prepare`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from config.findings import Finding
from config.schema import ACTOR_ROLE, Config
from rollout.batch import Batch
from rollout.tokenizer import Tokenizer
from trainer.algorithms.roles import actor_role, reward_model_role
from trainer.cluster.generator import Generator
from trainer.cluster.model import Model
from trainer.cluster.models import Models
from trainer.curriculum.base import Curricula
from trainer.curriculum.order import RunLength
from trainer.data.mixed_rows import MixedRows
from trainer.data.prompts import PromptSet
from trainer.episodes.environment import Environment, reward_role_names
from trainer.episodes.scheduler import Scheduler
from trainer.episodes.source import Source
from trainer.evaluation.validation import held_out, validate_by_sampling
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from trainer.monitoring.recorder import Recorder
from trainer.storage.checkpoint import Progress
from trainer.storage.run_folder import RunFolder
from trainer.storage.snapshot import Snapshot
from workers.optim.optimizer import learning_rate
from workers.roles import Roles


@dataclass(frozen=True)
class Setup:
    """What a run has loaded and started, apart from its models."""

    config: Config
    training_rows: MixedRows
    validation_rows: MixedRows
    folder: RunFolder
    loggers: LoggerGroup
    generator: Generator
    """It is None in a run that does not sample, which has no environments either."""
    environments: dict[str, Environment]

    @property
    def length(self) -> RunLength:
        """Where training ends. A run that only validates has no such end."""
        return RunLength.of(self.config, self.training_rows)

    @cached_property
    def recorder(self) -> Recorder:
        """The writer of what the run keeps of its episodes, in training and in validation."""
        return Recorder(self.config, self.folder, self.training_rows, self.validation_rows)


@dataclass(frozen=True)
class Schedule:
    """Where a run stands."""

    step: int
    """The step that is being taken, counted from 1."""
    total_steps: int
    """The expected number of steps, which changes where a filter uses the data up sooner."""

    def learning_rate(self, model: Model) -> float:
        """Return the rate that the model's own settings give for this step."""
        assert model.role.training
        return learning_rate(model.role.training.optim, self.step, self.total_steps)


class Algorithm(ABC):
    """A way to train. It declares its models, names its batches' source, and learns from each."""

    needs_signal = True
    """Whether it learns only from scores that differ. Then a run warns where there are none."""
    always_validates_at_end = False
    rehearsal_settings: ClassVar[dict[str, Any]] = {}
    """The settings with which a rehearsal's random model goes through all of `learn`."""

    def __init__(self, config: Config, models: Models) -> None:
        self.models = models
        self.actor = models[ACTOR_ROLE]

    @classmethod
    def roles(cls, config: Config) -> Roles:
        """Declare the models that it needs, the actor first."""
        return {ACTOR_ROLE: actor_role(config)}

    @classmethod
    def roles_of_run(cls, config: Config) -> Roles:
        """Return the declared models that this run needs, and any that its rewards need."""
        roles = cls.roles(config)
        if config.trainer.val_only:
            roles = {ACTOR_ROLE: roles[ACTOR_ROLE]}
        for environment, name in reward_role_names(config).items():
            roles.setdefault(name, reward_model_role(config.by_environment[environment]))
        return {name: replace(role, has_images=config.has_images) for name, role in roles.items()}

    @classmethod
    def findings(
        cls, config: Config, tokenizer: Tokenizer, rows: PromptSet | None, longest_wait_s: float
    ) -> Iterator[Finding]:
        """Check what it needs beyond its roles, before a run trains. A replay has no `rows`."""
        yield from ()

    @classmethod
    def missing_columns(cls, config: Config, saved: Batch) -> Iterable[str]:
        """Say what `learn` would miss in the episodes that another run has saved."""
        return ()

    @classmethod
    def settings_from_data(cls, rows: PromptSet) -> dict[str, Any]:
        """Return the settings that follow from the training rows, by key."""
        return {}

    def use_starting_weights(self, setup: Setup, start: Progress) -> None:  # noqa: B027
        """Compute what needs the models as they were before step 1.

        Each start calls it before it loads a checkpoint. There is no environment yet.
        """

    @abstractmethod
    def source(self, setup: Setup, curricula: Curricula, start: Snapshot) -> Source:
        """Return the source of its batches, which goes on from `start`."""

    def prepare(self, batch: Batch, setup: Setup, meter: Meter) -> Batch:
        """Add the columns that need the rows or the engine."""
        return batch

    @abstractmethod
    def learn(self, batch: Batch, schedule: Schedule, meter: Meter) -> Batch | None:
        """Update the models on rows that each have a token to train.

        Return the rows if it has given them advantages, which the report then shows.
        """

    @abstractmethod
    def validate(self, setup: Setup, step: int) -> Metrics:
        """Return the metrics of the held-out rows, or none if there are no such rows."""

    def state_dict(self) -> dict[str, Any]:
        """Return what it carries from one step to the next, as values that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from a checkpoint's state. It may be another algorithm's, or empty."""


class OnlineAlgorithm(Algorithm):
    """An algorithm that learns from the actor's own scored episodes, in any mode."""

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self._lowest_in_validation: dict[str, Metrics] = {}

    def source(self, setup: Setup, curricula: Curricula, start: Snapshot) -> Source:
        return Scheduler(
            setup.config,
            setup.length,
            curricula,
            setup.environments,
            setup.generator,
            lambda: self.actor.version,
            start,
        )

    def validate(self, setup: Setup, step: int) -> Metrics:
        return validate_by_sampling(
            held_out(setup.environments, setup.validation_rows, setup.config),
            setup.generator,
            step,
            setup.config.trainer.log_val_generations,
            setup.recorder,
            setup.loggers,
            self._lowest_in_validation,
        )
