"""Import a user's file, whose neighbours take precedence over Tandem's packages of their names."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from config.errors import UserError, first_line, suggestion
from tandem_internal.paths import SHADOWABLE_PACKAGES, TANDEM_ROOT


class _UserPackageFinder:
    """An import hook that finds the user's own `config`, `reward` and so on before Tandem's."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = [str(folder) for folder in folders if folder != TANDEM_ROOT]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, self._folders) if name in SHADOWABLE_PACKAGES else None
        if spec is None or spec.origin:
            return spec
        # A folder named config that holds only YAML files is not one of the user's packages.
        holds_code = any(
            any(Path(folder).glob("*.py")) for folder in spec.submodule_search_locations or ()
        )
        return spec if holds_code else None


@contextmanager
def user_imports_first(path: str | Path) -> Iterator[Path]:
    """For a block, make imports look beside a file and then in the working directory."""
    file = Path(path).expanduser()
    folders = [file.resolve().parent, Path.cwd()]
    finder = _UserPackageFinder(folders)
    clashes = {name for name in SHADOWABLE_PACKAGES if finder.find_spec(name)}

    def pop_clashing_modules() -> dict[str, ModuleType]:
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.partition(".")[0] in clashes
        }

    tandem_modules, search_path = pop_clashing_modules(), list(sys.path)
    sys.meta_path.insert(0, finder)
    sys.path[:0] = map(str, folders)
    try:
        yield file
    finally:
        sys.meta_path.remove(finder)
        # The folders stay on the path, last, for imports inside the user's functions.
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        pop_clashing_modules()
        sys.modules.update(tandem_modules)


def import_file(file: Path, key: str) -> ModuleType:
    """Run `file` as a module.

    Call it within `user_imports_first`. `key` is the setting that named the file.
    """
    if not file.is_file():
        raise UserError(f"{key}: there is no file {file.absolute()}. Check the path.")
    name = f"user_{file.stem}"
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(file)
        ]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise UserError(
            f"{key}: {place} fails on import: {type(error).__name__}: {first_line(error)}"
        ) from None
    return module


def callable_in(module: ModuleType, name: str, key: str) -> Any:
    """Return the module's function or class `name`, or raise a `UserError` that cites `key`."""
    if not callable(function := getattr(module, name, None)):
        names = [
            other
            for other, value in vars(module).items()
            if callable(value) and not other.startswith("_")
        ]
        raise UserError(
            f"{key}: {module.__file__} defines no {name}.{suggestion(name, names)} It has: "
            f"{', '.join(names)}."
        )
    return function


def accepted_arguments(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    """Return those of the offered keyword arguments that `function` takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}
