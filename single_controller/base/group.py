"""The protocol through which the driver calls a group of workers, wherever they run."""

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
    """The time that a call may go without progress."""

    seconds: float = math.inf
    key: str = ""
    """The config key that changes it, for error messages."""
    logs_waiting: bool = False
    """Whether the driver logs now and then which ranks it is waiting for."""


class WorkerGroup(Protocol):
    """A group of workers that is called as one.

    Each registered method of the workers is a method of the group, and returns a list with one result per rank.
    """

    world_size: int
    locations: list[Location]
    prepared: list[Any]
    """What the `prepare` function returned in each process, before that process built its worker."""
    should_interrupt: Callable[[], bool] = staticmethod(lambda: False)
    """This is polled during a call. Once it returns true, the workers' `interrupted` is set."""
    on_progress: Callable[[int], None] | None = None
    """This is called during a long call, with the units of work that all workers together have done."""
    before_shutdown: Callable[[], Any] = staticmethod(lambda: None)
    """This is called before the workers are stopped, provided that all are still alive."""

    def set_timeout(self, timeout: Timeout) -> None:
        """Set the deadline of the calls that follow."""

    def check_alive(self, phase: str) -> None:
        """Raise if a worker has died while the group was idle."""

    def shutdown(self) -> None:
        """Stop the workers. A second call does nothing."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The workers have no method {name} that is marked with @register.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
