"""Find the user's code that a config names, and the local modules that it imports.

Nothing is run, so an import whose name is computed goes unnoticed.
"""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from config.key_kinds import COPIED_KEYS
from config.schema import ROLLOUT, Config
from config.schema.environments import is_own_key, key_in
from tandem_internal.paths import is_users_file

LARGEST_PARSED = 2**20
TOOL_CLASS = re.compile(r"""class_name["']?\s*:\s*["']?([\w.]+)\.\w+""")
SCRIPT_KEYS = tuple(
    f"{ROLLOUT}.agent.{name}" for name in ("command", "workspace.setup", "workspace.verifier")
)
VERIFIERS_KEY = f"{ROLLOUT}.agent.verifiers"


def user_files(config: Config) -> dict[str, Path]:
    """Return each file under a name that begins with the setting that leads to it.

    Those that a setting names come first, then what they import, and then the files of folders.
    """
    named = dict(_named_paths(config))
    files = {name: path for name, path in named.items() if path.is_file()}
    seen = {file.resolve() for file in files.values()}
    for owner, file in list(files.items()):
        files |= {f"{owner}: {name}": module for name, module in _imported_by(file, seen)}
    for owner, folder in named.items():
        if folder.is_dir():
            inside = modules_in(folder) if VERIFIERS_KEY in owner else _files_in(folder)
            files |= {f"{owner}: {file.relative_to(folder)}": file for file in inside}
    return files


def modules_in(folder: Path) -> list[Path]:
    """Return a project's Python files, without those in hidden folders such as `.venv`."""
    files = sorted(folder.rglob("*.py"))
    return [file for file in files if "/." not in f"/{file.relative_to(folder)}"]


def scripts_in(command: str) -> list[Path]:
    """Return the scripts that a shell command names."""
    files = (
        Path(word.strip("'\""))
        for word in command.split()
        if re.search(r"\.(py|sh|[mc]?js|ts)\b", word)
    )
    return [file for file in files if os.path.isfile(file)]  # noqa: PTH113  (This one takes a name of any length.)


def _named_paths(config: Config) -> Iterator[tuple[str, Path]]:
    for environment, own in config.by_environment.items():
        for key in (*COPIED_KEYS, *SCRIPT_KEYS, VERIFIERS_KEY):
            paths = _paths_of(own, key)
            is_shared = not is_own_key(key) or paths == _paths_of(config, key)
            name = key if is_shared else key_in(environment, key)
            for number, path in enumerate(paths, start=1):
                yield name if number == 1 else f"{name} ({number})", path


def _paths_of(config: Config, key: str) -> list[Path]:
    if key == VERIFIERS_KEY:
        return list(filter(None, [config.rollout.agent.verifiers.local_path]))
    if not (value := config.value(key)):
        return []
    if key in SCRIPT_KEYS:
        return scripts_in(value)
    names = value if isinstance(value, list) else [value]
    if key == "reward.functions":
        names = [entry.rpartition(":")[0] for entry in names]
    return [Path(name).expanduser() for name in dict.fromkeys(names) if name]


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))


def _imported_by(start: Path, seen: set[Path]) -> Iterator[tuple[str, Path]]:
    """Yield each local module that a file leads to, with its path from where it is found."""
    folders = [start.resolve().parent, Path.cwd(), *(Path(one).resolve() for one in sys.path)]
    waiting = [start.resolve()]
    for file in waiting:
        for module in _needed_by(file, folders):
            if module not in seen and is_users_file(module):
                seen.add(module)
                waiting.append(module)
                folder = next(filter(module.is_relative_to, folders), module.parent)
                yield str(module.relative_to(folder)), module


def _needed_by(file: Path, folders: list[Path]) -> Iterator[Path]:
    try:
        with file.open("rb") as opened:
            content = opened.read(LARGEST_PARSED)
    except OSError:
        return
    if file.suffix == ".py":
        for level, name in _imports_in(content):
            yield from _module_files(name, list(file.parents)[level - 1 : level] or folders)
    else:  # A list of tools names their classes, and a shell script or an MCP server its scripts.
        text = content.decode(errors="replace")
        for name in TOOL_CLASS.findall(text):
            yield from _module_files(name, folders)
        yield from (script.resolve() for script in scripts_in(re.sub(r"[\[\],]", " ", text)))


def _imports_in(source: bytes) -> Iterator[tuple[int, str]]:
    """Yield the number of leading dots and the name of all that may be an imported module."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = f"{node.module}." if node.module else ""
            yield from ((node.level, package + alias.name) for alias in node.names)


def _module_files(name: str, folders: list[Path]) -> list[Path]:
    """Return the files that importing a dotted name runs, from the first folder that has any."""
    parts = name.split(".")
    for folder in folders:
        paths = [folder.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
        candidates = [file for path in paths for file in (path / "__init__.py", Path(f"{path}.py"))]
        if files := [file.resolve() for file in candidates if os.path.isfile(file)]:  # noqa: PTH113  (This one raises nothing.)
            return files
    return []
