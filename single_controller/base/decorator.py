"""Mark a worker's method as callable on the whole group, and say how its arguments reach the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Dispatch(Enum):
    ONE_TO_ALL = auto()
    """Every rank gets the same arguments."""
    DP_COMPUTE = auto()
    """Each argument is a list with one item per rank."""
    ALL_TO_ALL = auto()
    """Like DP_COMPUTE if every argument is such a list, and like ONE_TO_ALL otherwise."""


class Execute(Enum):
    ALL = auto()
    RANK_ZERO = auto()


@dataclass(frozen=True)
class Registration:
    dispatch: Dispatch
    execute: Execute
    blocking: bool


def register(
    dispatch_mode: Dispatch = Dispatch.ALL_TO_ALL, execute_mode: Execute = Execute.ALL, blocking: bool = True
) -> Callable[[Method], Method]:
    def mark(method: Method) -> Method:
        method.__dict__["registration"] = Registration(dispatch_mode, execute_mode, blocking)
        return method

    return mark


def arguments_by_rank(mode: Dispatch, ranks: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Arguments]:
    one_each = all(isinstance(value, list) and len(value) == ranks for value in (*args, *kwargs.values()))
    if mode is Dispatch.DP_COMPUTE and not one_each:
        raise ValueError(f"With Dispatch.DP_COMPUTE each argument must be a list of {ranks} items, one per rank.")
    if mode is Dispatch.ONE_TO_ALL or not one_each:
        return [(args, kwargs)] * ranks
    return [
        (tuple(value[rank] for value in args), {name: value[rank] for name, value in kwargs.items()})
        for rank in range(ranks)
    ]
