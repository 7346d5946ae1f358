"""Read a pickle that someone else may have written, without running any code that it names."""

import io
import pickle
from collections.abc import Callable
from typing import Any

Resolver = Callable[[str, str], Any]
"""Given a module and a name, it returns a class or function that is harmless to call, or None."""


class RefusedPickleError(pickle.UnpicklingError):
    """A pickle names a class or a function that is not known to be harmless."""


def load_pickle(content: bytes, resolve: Resolver) -> Any:
    """Return the pickled value. It can call only what `resolve` hands out, and imports nothing."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (found := resolve(module, name)) is None:
                raise RefusedPickleError(f"it names {module}.{name}, which could run code")
            return found

    return Unpickler(io.BytesIO(content)).load()
