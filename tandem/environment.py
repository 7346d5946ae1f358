"""One of several tasks in a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

Data = Any
"""A path or a hub name, a list of dicts, a data frame or a `datasets.Dataset`, or a list of any of
those."""
Reward = Callable[..., Any]


@dataclass(frozen=True)
class Environment:
    """Rows, with the agent that plays them and the rewards that score them.

    What it does not set, it takes from the run.
    """

    name: str
    _: KW_ONLY
    train_data: Data | None = None
    val_data: Data | None = None
    rewards: Reward | Sequence[Reward] = ()
    reward_weights: Sequence[float] | None = None
    agent: Callable[..., Any] | str | None = None
    weight: float = 1.0
    """Its share of each batch, relative to the others. With 0 it only validates."""
    settings: Sequence[str] | Mapping[str, Any] = ()
    """Overrides of the run's keys, or a dict of them."""
