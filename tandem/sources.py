"""Write the caller's functions as text that a person can compare, which their pickle is not."""

import functools
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from tandem_internal.paths import is_users_file
from tandem_internal.private_files import is_private, slow_digest

LONGEST_VALUE = 2000
UNAVAILABLE = "# Python has no source of"


def source_of(objects: Mapping[str, Any]) -> str:
    """Return the source of these objects, and of the user's code and values that they refer to."""
    seen: dict[int, Any] = {}
    parts = [part for name, value in objects.items() for part in _parts(name, value, seen)]
    return "\n".join(dict.fromkeys(parts))


def _parts(name: str, value: Any, seen: dict[int, Any]) -> Iterator[str]:
    # The objects are the user's, and may fail in any way. The run needs none of this.
    with suppress(Exception):
        if (text := _literal(value)) is not None:
            yield f"{name} = {_clipped(text)}"
        elif file := _private_file_of(value):
            yield f"# {name} is from {file.name}, with the digest {slow_digest(file.read_bytes())}."
        elif id(value) not in seen:
            seen[id(value)] = value
            yield from _definition(name, value)
            for own_name, referred in _referred(name, value).items():
                yield from _parts(own_name, referred, seen)


def _private_file_of(value: Any) -> Path | None:
    """Return the file of a module, a function or a class, if it is one that is never copied."""
    module = inspect.getmodule(value)
    if module is None or module.__name__ == "__main__" or not _is_users(module):
        return None
    file = Path(getattr(module, "__file__", None) or "")
    return file if is_private(file) else None


def _definition(name: str, value: Any) -> Iterator[str]:
    is_code = inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_code and _is_users(value):
        try:
            yield textwrap.dedent(inspect.getsource(value))
        except (OSError, TypeError):
            yield f"{UNAVAILABLE} {name}."
    elif inspect.isfunction(value):
        yield f"# {name} is {value.__module__}.{value.__qualname__}."


def _referred(name: str, value: Any) -> dict[str, Any]:
    """Return what an object's behaviour depends on, by name."""
    if isinstance(value, functools.partial):
        positional = {f"{name}.args[{number}]": one for number, one in enumerate(value.args)}
        return {name: value.func} | positional | value.keywords
    if inspect.ismethod(value):
        return {name: value.__func__, "self": value.__self__}
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {f"{name}[{key!r}]": item for key, item in items if callable(item)}
    if inspect.ismodule(value):
        return {}
    if inspect.isfunction(value):
        return (_variables_of(value) if _is_users(value) else {}) | _wrapped(name, value)
    if inspect.isclass(value):
        methods = {own: one for own, one in vars(value).items() if inspect.isfunction(one)}
        bases = {base.__name__: base for base in value.__bases__}
        return methods | bases if _is_users(value) else {}
    if not _is_users(type(value)):
        return _wrapped(name, value)
    fields = {f"{name}.{own}": one for own, one in getattr(value, "__dict__", {}).items()}
    return {type(value).__name__: type(value)} | fields


def _variables_of(function: Any) -> dict[str, Any]:
    """Return the globals that a function may read, the variables around it, and its defaults."""
    names = sorted(_names_in(function.__code__) & function.__globals__.keys())
    parameters = inspect.signature(function).parameters.values()
    return {
        **{name: function.__globals__[name] for name in names if not name.startswith("__")},
        **inspect.getclosurevars(function).nonlocals,
        **{one.name: one.default for one in parameters if one.default is not one.empty},
    }


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return set(code.co_names).union(*inner)


def _wrapped(name: str, value: Any) -> dict[str, Any]:
    inner = inspect.getattr_static(value, "__wrapped__", None)
    return {name: inner} if inner else {}


def _is_users(code: Any) -> bool:
    name = code.__name__ if inspect.ismodule(code) else code.__module__
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return file is not None and is_users_file(Path(file))


def _literal(value: Any) -> str | None:
    """Return plain data as text that is the same in every process, and None for anything else."""
    if value is None or isinstance(value, int | float | str | bytes):
        return repr(value)
    if isinstance(value, re.Pattern):
        return f"re.compile({value.pattern!r}, {value.flags})"
    if not isinstance(value, list | tuple | set | frozenset | dict):
        return None
    items = [_literal(item) for item in (value.items() if isinstance(value, dict) else value)]
    if None in items:
        return None
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(str, items))) + "}"
    return repr(value)


def _clipped(text: str) -> str:
    if len(text) <= LONGEST_VALUE:
        return text
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()
    return f"...  # {len(text):,} characters, digest {digest}"
