"""Import a user's Python file so that its neighbours win over Tandem's packages of the same name."""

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

TANDEM_ROOT = Path(__file__).resolve().parents[2]
COMMON_NAMES = ("config", "reward", "rollout", "trainer", "workers")


class _OwnFolderFinder:
    def __init__(self, folders: list[Path]) -> None:
        self._folders = [str(folder) for folder in folders if folder != TANDEM_ROOT]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, self._folders) if name in COMMON_NAMES else None
        # A folder of YAML files named config is not a package of the user's.
        holds_code = spec and (
            spec.origin or any(any(Path(p).glob("*.py")) for p in spec.submodule_search_locations or ())
        )
        return spec if holds_code else None


@contextmanager
def own_folder_first(file: Path) -> Iterator[None]:
    """Meanwhile, imports look beside `file` and then in the working directory, as they would for a script."""
    folders = [file.resolve().parent, Path.cwd()]
    finder = _OwnFolderFinder(folders)
    clashes = {name for name in COMMON_NAMES if finder.find_spec(name)}

    def take_clashing() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in clashes}

    ours, search_path = take_clashing(), list(sys.path)
    sys.meta_path.insert(0, finder)
    sys.path[:0] = map(str, folders)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        # The folders stay on the path, last, for imports inside the user's functions.
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        take_clashing()
        sys.modules.update(ours)


def import_file(file: Path, key: str) -> ModuleType:
    """Run `file` as a module. Call it within `own_folder_first`. `key` is the setting that named the file."""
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
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise UserError(f"{key}: {place} fails on import: {type(error).__name__}: {first_line(error)}") from None
    return module


def callable_in(module: ModuleType, name: str, key: str) -> Any:
    if not callable(found := getattr(module, name, None)):
        names = [other for other, value in vars(module).items() if callable(value) and not other.startswith("_")]
        raise UserError(
            f"{key}: {module.__file__} defines no {name}.{suggestion(name, names)} It has: {', '.join(names)}."
        )
    return found


def accepted_arguments(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the offered keyword arguments that `function` takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}
