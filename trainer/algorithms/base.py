"""What the training loop asks of an algorithm."""

from abc import ABC, abstractmethod

from config.schema import Config
from rollout.batch import Batch
from trainer.cluster.training_client import TrainingClient
from trainer.monitoring.meter import Meter
from workers.roles import Roles


class Algorithm(ABC):
    """A way to train.

    It declares its models, and decides which columns they compute and which rows they learn from.
    """

    def __init__(
        self, config: Config, client: TrainingClient, total_steps: int, kl_coefficient: float | None
    ) -> None:
        """Start the algorithm.

        `kl_coefficient` is the one that a checkpoint or a saved step holds.
        """
        self.config = config
        self.client = client
        self.total_steps = total_steps

    @classmethod
    @abstractmethod
    def roles(cls, config: Config) -> Roles:
        """Declare the models that the workers must load, in that order."""

    @abstractmethod
    def learn(self, batch: Batch, step: int, meter: Meter) -> Batch | None:
        """Update the models on rows that all have a token to train.

        Return them if they now have advantages.
        """

    @property
    def kl_coefficient(self) -> float | None:
        """The algorithm's only state, which checkpoints keep."""
        return None
