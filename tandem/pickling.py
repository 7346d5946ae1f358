"""Pickle the caller's functions and values for one of Tandem's processes."""

import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tandem.errors import UserError
from tandem_internal.paths import SHADOWABLE_PACKAGES, TANDEM_ROOT


def pickled(value: Any, name: str, with_code_of: Iterable[ModuleType] = ()) -> bytes:
    """Return a pickle that holds the code of these modules, where others are only named."""
    # Tandem's processes have packages of these names, so the caller's travel with the code.
    shadowed = filter(_is_callers, map(sys.modules.get, SHADOWABLE_PACKAGES))
    registered = cloudpickle.list_registry_pickle_by_value()
    modules: set[Any] = {*shadowed, *with_code_of}
    modules = {module for module in modules if module.__name__ not in registered}
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(value)
    except Exception as error:  # Whatever the functions refer to decides how this fails.
        raise UserError(
            f"{name} cannot be sent to another process: {error}. Create what cannot be "
            "pickled, such as a client or a lock, inside the function."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def modules_beside(function: Any) -> list[ModuleType]:
    """Return the modules in the folder of a function's file, which a cluster's nodes may lack."""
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
