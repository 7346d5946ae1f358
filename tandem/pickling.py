"""Pickle the caller's functions and values for one of Tandem's processes."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tandem.errors import UserError
from tandem_internal.paths import SHADOWABLE_PACKAGES, TANDEM_ROOT
from tandem_internal.pickled_function import PickledFunction

_REGISTRY_LOCK = threading.Lock()


def pickled(value: Any, name: str, with_code_of: Iterable[ModuleType] = ()) -> bytes:
    """Return a pickle that holds the code of these modules, where others are only named."""
    # Tandem's processes have packages of these names, so the caller's travel with the code.
    shadowed = filter(_is_callers, map(sys.modules.get, SHADOWABLE_PACKAGES))
    modules: set[Any] = {*shadowed, *with_code_of}
    with _REGISTRY_LOCK, ExitStack() as registrations:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(value)
        except Exception as error:  # Whatever the functions refer to decides how this fails.
            raise UserError(
                f"{name} cannot be sent to another process: {error}. Create what cannot be "
                "pickled, such as a client or a lock, inside the function."
            ) from None


def portable(function: Callable[..., Any], name: str) -> PickledFunction:
    """Return a function with the code of the modules beside it, which other nodes may lack."""
    return PickledFunction(pickled(function, name, _modules_beside(function)))


def _modules_beside(function: Any) -> list[ModuleType]:
    module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
    if not (file := getattr(module, "__file__", None)) or Path(file).is_relative_to(sys.prefix):
        return []
    folder = Path(file).parent
    files = {one: getattr(one, "__dict__", {}).get("__file__") for one in [*sys.modules.values()]}
    return [one for one, own in files.items() if own and Path(own).parent == folder]


def _is_callers(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return (
        bool(file) and Path(file or "").resolve() != TANDEM_ROOT / module.__name__ / "__init__.py"
    )
