"""A caller's function that keeps the pickle in which it has come."""

import inspect
import pickle
from typing import Any


class PickledFunction:
    """It is passed on as the same bytes.

    Pickled anew, a module of the caller's named `config` would turn into Tandem's own.
    """

    def __init__(self, code: bytes) -> None:
        self._code = code
        self._function = pickle.loads(code)

    @property
    def __signature__(self) -> inspect.Signature:
        # A torch module's own signature says nothing about that of its `forward`.
        return inspect.signature(getattr(self._function, "forward", self._function))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledFunction, (self._code,)
