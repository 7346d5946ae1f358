"""What the agent service tells its worker about a rollout."""

from dataclasses import dataclass

from rollout.batch import Batch
from rollout.engines.base import Request


@dataclass(frozen=True)
class Abandoned:
    """No agent waits for this request any more."""

    request_id: int


@dataclass(frozen=True)
class Ended:
    """An episode has ended, and this is its row."""

    episode_id: int
    row: Batch


Event = Request | Abandoned | Ended
