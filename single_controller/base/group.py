"""The protocol through which the driver calls a group of workers, wherever they run."""

import math
from collections.abc import Callable, Mapping, Sequence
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


class Call(Protocol):
    """A call that some of a group's workers have been given."""

    def get(self) -> Any:
        """Wait for the results. A failure or a stall stops the group, and raises."""


class WorkerGroup(Protocol):
    """A group of workers that is called as one.

    Each registered method of the workers is a method of the group, and returns a list with one
    result per rank.
    """

    world_size: int
    locations: list[Location]
    prepared: list[Any]
    """What the `prepare` function returned in each process, before that built its worker."""
    on_progress: Callable[[int], None] | None = None
    """This is called during a long call, with the units of work that all workers have done."""
    before_shutdown: Callable[[], Any] = staticmethod(lambda: None)
    """This is called before the workers are stopped, provided that all are still alive."""

    def set_timeout(self, timeout: Timeout) -> None:
        """Set the deadline of the calls that follow."""

    def start_call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> Call:
        """Start a method on some ranks, each with its own arguments.

        A worker runs its calls in their order.
        """

    def wait_for_any(self, calls: Sequence[Call], timeout_s: float) -> list[Call]:
        """Return the calls that are ending, failing or stalled, once there is one.

        They may be other groups' too.
        """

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
