"""Describe the caller's functions, with all of the caller's code and values that they refer to.

Their pickle cannot serve for that, since it differs from one process to the next.
"""

import dis
import functools
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from tandem_internal.paths import is_users_file
from tandem_internal.private_files import is_private, slow_digest

LONGEST_VALUE = 2000
MOST_ITEMS = 100
UNAVAILABLE = "# Python has no source of"
Named = tuple[str, Any]
Seen = dict[int, Named]
"""The objects that are described already, by id. Holding them keeps their ids from being reused."""


class Source(NamedTuple):
    """A description of some functions."""

    text: str
    """What a person reads and compares."""
    digest: str
    """What a resume compares. It is the same in every process."""


class _Part(NamedTuple):
    shown: str
    compared: str


def source_of(objects: Mapping[str, Any]) -> Source:
    parts = list(_parts_of_all(objects.items(), {}))
    text = "\n".join(dict.fromkeys(part.shown for part in parts if part.shown))
    digest = _digest(part.compared for part in parts)
    if UNAVAILABLE in text:
        text += f"\n# The digest of the compiled code is {digest}.\n"
    return Source(text, digest)


def _parts_of_all(objects: Iterable[Named], seen: Seen) -> Iterator[_Part]:
    for name, value in objects:
        # The objects are the user's, and may fail in any way. That is no reason to refuse a run.
        with suppress(Exception):
            yield from _parts(name, value, seen)


def _parts(name: str, value: Any, seen: Seen) -> Iterator[_Part]:
    if (text := _literal(value)) is not None:
        yield _plain(f"{name} = {_clipped(text)}")
    elif id(value) in seen:
        yield _Part("", f"{name} is {seen[id(value)][0]}")
    else:
        seen[id(value)] = name, value
        if file := _private_file_of(value):
            digest = slow_digest(file.read_bytes())
            yield _plain(f"# {name} is from {file.name}, with the digest {digest}.")
            return
        yield from _definition(name, value)
        parts = _parts_of_all(_referred(name, value), seen)
        if isinstance(value, list | tuple | dict) and len(value) > MOST_ITEMS:
            digest = _digest(part.compared for part in parts)
            yield _plain(f"{name} = ...  # {len(value):,} items, digest {digest}")
        else:
            yield from parts


def _plain(text: str) -> _Part:
    return _Part(text, text)


def _private_file_of(value: Any) -> Path | None:
    """Return the file of a module, a function or a class, if it is one that is never copied."""
    module = inspect.getmodule(value)
    if module is None or module.__name__ == "__main__" or not _is_users(module):
        return None
    file = Path(getattr(module, "__file__", None) or "")
    return file if is_private(file) else None


def _definition(name: str, value: Any) -> Iterator[_Part]:
    is_code = inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_code and _is_users(value):
        try:
            source = textwrap.dedent(inspect.getsource(value))
        except (OSError, TypeError):
            source = f"{UNAVAILABLE} {name}."
        # The code of a script or a notebook is sent as it was compiled, and a lambda's source is
        # the whole line around it. Other modules are imported again, from their files.
        is_imported = _module_name(value) != "__main__"
        compiled = _code_text(value.__code__) if inspect.isfunction(value) else ""
        yield _Part(source, f"{name} {compiled} {source if is_imported else ''}")
    elif callable(value) and not isinstance(value, functools.partial):
        owner = value if hasattr(value, "__qualname__") else type(value)
        yield _plain(f"# {name} is {owner.__module__}.{owner.__qualname__}.")


def _referred(name: str, value: Any) -> Iterator[Named]:
    """Yield what an object's behaviour depends on."""
    if isinstance(value, functools.partial):
        yield name, value.func
        yield from ((f"{name}.args[{number}]", one) for number, one in enumerate(value.args))
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield from ((name, value.__func__), ("self", value.__self__))
    elif isinstance(value, staticmethod | classmethod):
        yield name, value.__func__
    elif isinstance(value, property):
        yield name, value.fget
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{number}]", item) for number, item in enumerate(value))
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield f"{name}[{_literal(key) or number}]", item
    elif inspect.isfunction(value):
        yield from _variables_of(value)
    elif inspect.isclass(value):
        yield from _members_of(value) if _is_users(value) else ()
    elif _is_users(type(value)):
        yield type(value).__name__, type(value)
        fields = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        own_fields = (own for own in fields if not own.startswith("__"))
        yield from ((f"{name}.{own}", getattr(value, own, None)) for own in own_fields)
    if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):
        yield name, wrapped


def _members_of(kind: type) -> Iterator[Named]:
    for name, member in vars(kind).items():
        if inspect.isfunction(member) or not name.startswith("__"):
            yield f"{kind.__name__}.{name}", member
    yield from ((base.__name__, base) for base in kind.__bases__ if base is not object)


def _variables_of(function: Any) -> Iterator[Named]:
    """Yield the variables around a function, and for one of the user's its globals and defaults."""
    yield from inspect.getclosurevars(function).nonlocals.items()
    if not _is_users(function):
        return
    instructions = list(_instructions(function.__code__))
    read = {one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    attributes = {one.argval for one in instructions if one.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    for name in sorted(read & function.__globals__.keys()):
        if not name.startswith("__"):
            yield from _with_attributes(name, function.__globals__[name], attributes)
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    yield from ((one.name, one.default) for one in parameters if one.default is not one.empty)


def _with_attributes(name: str, value: Any, attributes: set[str]) -> Iterator[Named]:
    """Yield a global and, if it is one of the user's modules, what may be read from it."""
    yield name, value
    if inspect.ismodule(value) and _is_users(value) and not _private_file_of(value):
        for own in sorted(attributes & vars(value).keys()):
            yield from _with_attributes(f"{name}.{own}", vars(value)[own], attributes - {own})


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of its comprehensions and inner functions."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _code_text(code: CodeType) -> str:
    """Return what code does, without the file and lines that change when a cell is run again."""
    constants = [
        _code_text(one) if isinstance(one, CodeType) else _literal(one) or repr(one)
        for one in code.co_consts
    ]
    return f"{code.co_code.hex()} {code.co_names} {code.co_varnames} {' '.join(constants)}"


def _module_name(code: Any) -> str:
    if inspect.isfunction(code):  # A decorator gives its wrapper the `__module__` of what it wraps.
        return code.__globals__.get("__name__", "__main__")
    return code.__name__ if inspect.ismodule(code) else code.__module__


def _is_users(code: Any) -> bool:
    if (name := _module_name(code)) == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return file is not None and _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    return is_users_file(Path(file))


def _literal(value: Any) -> str | None:
    """Return plain data as text that is the same in every process, and None for anything else."""
    if value is None or isinstance(value, int | float | str | bytes):
        return repr(value)
    if isinstance(value, re.Pattern):
        return f"re.compile({value.pattern!r}, {value.flags})"
    if isinstance(value, dict):
        keys, items = _literals(value), _literals(value.values())
        if keys is None or items is None:
            return None
        return "{" + ", ".join(map("{}: {}".format, keys, items)) + "}"
    is_collection = isinstance(value, list | tuple | set | frozenset)
    if not is_collection or (items := _literals(value)) is None:
        return None
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(items)) + "}"
    return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(items))


def _literals(values: Iterable[Any]) -> list[str] | None:
    texts = []
    for value in values:
        if (text := _literal(value)) is None:
            return None
        texts.append(text)
    return texts


def _clipped(text: str) -> str:
    if len(text) <= LONGEST_VALUE:
        return text
    return f"...  # {len(text):,} characters, digest {_digest([text])}"


def _digest(texts: Iterable[str]) -> str:
    return hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=6).hexdigest()
