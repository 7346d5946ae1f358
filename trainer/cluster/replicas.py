"""The engine's replicas as the driver sees them, and those that share the trainer's devices."""

from dataclasses import dataclass
from typing import Protocol

from rollout.environments.service.client import ServiceSettings
from rollout.replica import Slice
from single_controller.base.errors import WorkerError
from single_controller.base.group import Call, WorkerGroup


@dataclass(frozen=True, eq=False)
class Replica:
    """One copy of the engine, on these ranks of a group."""

    index: int
    group: WorkerGroup
    ranks: range

    def start_slice(self, order: Slice) -> Call:
        """Let the replica generate for a while. Only its first rank needs the episodes."""
        without_episodes = Slice(order.sampling, order.stream, pauses=order.pauses)
        orders = {
            rank: (order if rank == self.ranks[0] else without_episodes,) for rank in self.ranks
        }
        return self.group.start_call("generate", orders)


class Replicas(Protocol):
    """The replicas of a run."""

    live: list[Replica]
    """Those that can take episodes."""
    devices: int
    """The number of devices that they have beside the trainer's."""

    def start_agents(self, settings: ServiceSettings) -> None:
        """Have every replica run its episodes in an agent loop from now on."""

    def sync_weights(self) -> None:
        """Make every replica ready to generate with the newest weights.

        The trainer must be idle.
        """

    def admit_replacements(self) -> None:
        """Take in the replicas that have started in place of lost ones.

        The trainer must be idle.
        """

    def lose(self, replica: Replica, error: WorkerError) -> None:
        """Go on without a replica whose call has failed, or raise the error."""


class ColocatedReplicas:
    """Replicas in the trainer's own processes, which therefore fail together with it."""

    devices = 0

    def __init__(self, group: WorkerGroup, size: int) -> None:
        self._group = group
        starts = range(0, group.world_size, size)
        self.live = [
            Replica(index, group, range(start, start + size)) for index, start in enumerate(starts)
        ]

    def start_agents(self, settings: ServiceSettings) -> None:
        self._group.start_agents(settings)

    def sync_weights(self) -> None:
        self._group.sync_weights()

    def admit_replacements(self) -> None:
        """Do nothing, since none is ever replaced by itself."""

    def lose(self, replica: Replica, error: WorkerError) -> None:
        raise error
