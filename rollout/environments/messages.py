"""What a worker and its agent service tell each other.

Each message has the number of the rollout that it concerns.
"""

from dataclasses import dataclass

from rollout.batch import Batch
from rollout.engines.base import Completion, Request, Sampling
from rollout.episodes import Episode


@dataclass(frozen=True)
class Open:
    """Begin a rollout. This is its first message."""

    sampling: Sampling
    stream: str


@dataclass(frozen=True)
class Start:
    episodes: list[Episode]


@dataclass(frozen=True)
class Cancel:
    episode_ids: list[int]


@dataclass(frozen=True)
class Deliver:
    completions: list[Completion]


@dataclass(frozen=True)
class Abandoned:
    """No agent waits for this request any more."""

    request_id: int


@dataclass(frozen=True)
class Ended:
    """An episode has ended, and this is its row."""

    episode_id: int
    row: Batch


Order = Open | Start | Cancel | Deliver
"""A message from the worker."""
Event = Request | Abandoned | Ended
"""A message from the service."""
