"""What a run asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from config.schema import ACTOR_ROLE, Config
from rollout.batch import Batch
from trainer.algorithms.roles import actor_role, reward_model_role
from trainer.cluster.generator import Generator
from trainer.cluster.model import Model
from trainer.cluster.models import Models
from trainer.episodes.environment import Environment
from trainer.monitoring.meter import Meter
from workers.optim.optimizer import learning_rate
from workers.roles import Roles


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
        if config.reward.reward_model.enable and config.needs_engine:
            roles["reward"] = reward_model_role(config)
        return {name: replace(role, has_images=config.has_images) for name, role in roles.items()}

    @classmethod
    def missing_columns(cls, config: Config, saved: Batch) -> Iterable[str]:
        """Say what `learn` would miss in the episodes that another run has saved."""
        return ()

    @abstractmethod
    def learn(self, batch: Batch, schedule: Schedule, meter: Meter) -> Batch | None:
        """Update the models on rows that each have a token to train.

        Return the rows if it has given them advantages, which the report then shows.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return what it carries from one step to the next, as values that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from a checkpoint's state. It may be another algorithm's, or empty."""


class OnlineAlgorithm(Algorithm):
    """An algorithm that learns from the actor's own scored episodes, in any mode."""

    def prepare(
        self, episodes: Batch, environment: Environment, generator: Generator, meter: Meter
    ) -> Batch:
        """Add the columns that need the rows or the engine. A replay finds them saved."""
        return episodes
