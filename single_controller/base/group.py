"""What the driver may ask of a group of workers, wherever they run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self


@dataclass(frozen=True)
class Location:
    """The node, GPU and process of one worker."""

    hostname: str
    address: str
    node_id: str
    gpu: int
    pid: int
    cores: int


@dataclass(frozen=True)
class Timeout:
    """How long a call may go without progress."""

    seconds: float = math.inf
    key: str = ""
    """The setting that changes it."""
    announces: bool = False


class WorkerGroup(Protocol):
    """Each registered method of the workers is a method of the group, and returns a list with a result per rank."""

    world_size: int
    locations: list[Location]
    prepared: list[Any]
    """What each process reported before its worker was built."""
    should_interrupt: Callable[[], bool]
    """Polled during a call. Once it is true, the workers' `interrupted` is set."""
    on_progress: Callable[[int], None] | None
    """Gets the units that all workers together have done of a long call."""
    before_shutdown: Callable[[], Any]
    """Called before workers that are all alive are stopped."""

    def set_timeout(self, timeout: Timeout) -> None:
        """Set the deadline of the calls that follow."""

    def check_alive(self, phase: str) -> None:
        """Raise if a worker has died while the group was idle."""

    def shutdown(self) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *error: object) -> None: ...
