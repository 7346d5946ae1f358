"""Mark a worker's method as callable on its group, and say how arguments reach the ranks."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])
WorkerClass = TypeVar("WorkerClass", bound=type)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Dispatch(Enum):
    """The ways in which a call's arguments are spread over the ranks."""

    ONE_TO_ALL = auto()
    """Every rank gets the same arguments."""
    DP_COMPUTE = auto()
    """Each argument is a list with one item per rank."""
    ALL_TO_ALL = auto()
    """It acts like DP_COMPUTE if every argument is such a list, and like ONE_TO_ALL otherwise."""


class Execute(Enum):
    """The ranks on which a call runs."""

    ALL = auto()
    RANK_ZERO = auto()


@dataclass(frozen=True)
class Registration:
    """The arguments of `register`, as they are kept on a method."""

    dispatch: Dispatch
    execute: Execute
    blocking: bool


def register(
    dispatch_mode: Dispatch = Dispatch.ALL_TO_ALL,
    execute_mode: Execute = Execute.ALL,
    blocking: bool = True,
) -> Callable[[Method], Method]:
    """Make a worker's method callable on its group.

    If it is not `blocking`, the call's result has `get()`.
    """

    def mark(method: Method) -> Method:
        method.__dict__["registration"] = Registration(dispatch_mode, execute_mode, blocking)
        return method

    return mark


def registered_methods(worker_class: type) -> list[tuple[str, Any]]:
    """Return the name and the function of each method that is marked with `register`."""
    return inspect.getmembers(worker_class, lambda member: hasattr(member, "registration"))


def delegates_to(**parts: type) -> Callable[[WorkerClass], WorkerClass]:
    """Give a worker class the registered methods of its parts.

    Each keyword is the attribute that holds a part.
    """

    def delegate(attribute: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(worker: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(getattr(worker, attribute), method.__name__)(*args, **kwargs)

        return call

    def add_methods(worker_class: WorkerClass) -> WorkerClass:
        for attribute, part in parts.items():
            for name, method in registered_methods(part):
                setattr(worker_class, name, delegate(attribute, method))
        return worker_class

    return add_methods


def arguments_by_rank(
    call: Registration, ranks: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Arguments]:
    """Return the positional and keyword arguments of each rank that runs the call."""
    if call.execute is Execute.RANK_ZERO:
        return [(args, kwargs)]
    one_each = all(
        isinstance(value, list) and len(value) == ranks for value in (*args, *kwargs.values())
    )
    if call.dispatch is Dispatch.DP_COMPUTE and not one_each:
        raise ValueError(
            f"With Dispatch.DP_COMPUTE each argument must be a list of {ranks} items, one per rank."
        )
    if call.dispatch is Dispatch.ONE_TO_ALL or not one_each:
        return [(args, kwargs)] * ranks
    return [
        (
            tuple(value[rank] for value in args),
            {name: value[rank] for name, value in kwargs.items()},
        )
        for rank in range(ranks)
    ]
