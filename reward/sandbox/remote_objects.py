"""Let tests use an answer's objects from another process. This file runs in the sandbox.

Plain data is copied, and any other object stays where it is, behind a `Remote`. The answer is not
trusted: it can make the tests build nothing but plain data, it cannot look inside their objects,
and it never sees what it is compared with.
"""

import builtins
import importlib
import io
import json
import operator
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from types import CoroutineType, ModuleType
from typing import Any, NoReturn

from .plain_data import (
    SCALARS,
    TYPES,
    as_plain,
    is_mutable,
    overwrite,
    plain_base,
    put_together,
    taken_apart,
)

ANSWER_FILE, TESTS_FILE = "solution.py", "tests.py"
UNARY = (
    *("len", "bool", "str", "repr", "hash", "int", "float"),
    *("iter", "next", "reversed", "abs", "round", "format"),
)
ACCESS = "getitem", "setitem", "delitem", "index", "neg", "pos", "invert"
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
ARITHMETIC = "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in (*UNARY, "getattr", "setattr", "isinstance")},
    **{name: getattr(operator, f"__{name}__") for name in (*ACCESS, *COMPARISONS, *ARITHMETIC)},
    "plain": as_plain,
    "await": lambda coroutine: importlib.import_module("asyncio").run(coroutine),
}
# These attributes lead to frames and to code, and so to the expected values.
INTERNALS = "_", "gi_", "cr_", "ag_"


class Peer:
    """One end of the connection. Either end may make a request while it answers one."""

    def __init__(self, descriptor: int, is_tests: bool) -> None:
        self.is_tests, self.received = is_tests, 0
        self._stream = socket.socket(fileno=descriptor).makefile("rwb")
        # It keeps two threads' messages apart, and is entered again by a request within a request.
        self._lock = threading.RLock()
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}

    def request(self, operation: str, *arguments: Any) -> Any:
        with self._lock:
            self.send("request", [operation, *arguments])
            return self.serve()

    def serve(self) -> Any:
        """Answer requests until a result arrives, and return or raise that."""
        while True:
            kind, content, printed = self._receive()
            print(printed, end="")  # A test may capture it.
            if kind == "result":
                return content
            if kind == "error":
                raise content
            self._answer(*content)

    def send(self, kind: str, content: Any, printed: str = "") -> None:
        line = json.dumps([kind, self._encoded(content), printed]).encode() + b"\n"
        with suppress(OSError):  # The next read finds the other end gone.
            self._stream.write(line)
            self._stream.flush()

    def _receive(self) -> tuple[str, Any, str]:
        try:
            kind, content, printed = json.loads(self._stream.readline())
            self.received += 1
            return kind, self._decoded(content), printed
        except Exception:  # A test that expects an error must not catch this one.
            fail("It ended before they had run.")

    def _answer(self, operation: str, *arguments: Any) -> None:
        printed = io.StringIO()
        try:
            with redirect_stdout(printed):
                result = self._perform(operation, *arguments)
            self.send("result", result, printed.getvalue())
        except BaseException as error:
            self.send("error", error, printed.getvalue())

    def _perform(self, operation: str, *arguments: Any) -> Any:
        # The answer could otherwise have the tests act on a module or a type that it has named.
        is_operator = operation in (*COMPARISONS, *ARITHMETIC)
        if self.is_tests and id(arguments[0]) not in self._lent and not is_operator:
            raise TypeError("That object is not the tests'.")
        if operation == "call":
            function, positional, named = arguments
            result, given = function(*positional, **named), [*positional, *named.values()]
            same = [index for index, value in enumerate(given) if value is result]
            return result, same, [value if is_mutable(value) else None for value in given]
        if self.is_tests and operation in ("getattr", "setattr") and not _is_public(arguments[1]):
            raise AttributeError(arguments[1])
        result = OPERATIONS[operation](*arguments)
        # The answer must be able to change a list in one of the tests' objects, such as a node's
        # children.
        return (
            _Lent(result)
            if self.is_tests and operation == "getattr" and is_mutable(result)
            else result
        )

    def _encoded(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is Remote:
            return ["yours", value._remote_id]
        if parts := taken_apart(value):
            return ["plain", parts[0], self._each(self._encoded, parts[1])]
        if isinstance(value, BaseException):
            fields = [
                kind,
                value.args,
                vars(value),
                str(value),
                trace_of(value, ANSWER_FILE, most=5),
            ]
            return ["error", *map(self._encoded, fields)]
        if isinstance(value, ModuleType):
            return ["module", value.__name__]
        if kind is type and any(value is known for known in TYPES.values()):
            return ["type", value.__name__]
        value = value.value if kind is _Lent else value
        # Holding the value also keeps its id from being given to another.
        self._lent[id(value)] = value
        if isinstance(value, type) and issubclass(value, BaseException):
            base = next(
                base
                for base in value.__mro__[1:]
                if issubclass(base, BaseException) or base is object
            )
            parent = None if value.__module__ == "builtins" else self._encoded(base)
            return ["error_class", id(value), value.__module__, value.__name__, parent]
        if kind is CoroutineType:
            return ["coroutine", id(value)]
        return ["mine", id(value), self._encoded(plain_base(value))]

    def _decoded(self, item: Any) -> Any:
        if type(item) in SCALARS:
            return item
        match item:
            case ["plain", name, parts]:
                return put_together(name, self._each(self._decoded, parts))
            case ["yours", number]:
                return self._lent[number]
            case ["mine", number, base]:
                return self._borrowed.setdefault(number, Remote(self, number, self._decoded(base)))
            case ["type", name]:
                return TYPES[name]
            case ["module", name]:
                return importlib.import_module(name)
            case ["coroutine", number]:
                return self._awaited(Remote(self, number, None))
            case ["error_class", number, module, name, parent]:
                return self._borrowed.setdefault(
                    number, _error_class(module, name, self._decoded(parent))
                )
            case ["error", *fields]:
                return _error(*map(self._decoded, fields))
        raise ValueError(item)

    @staticmethod
    def _each(convert: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        return items if SCALARS.issuperset(map(type, items)) else list(map(convert, items))

    async def _awaited(self, coroutine: "Remote") -> Any:
        return self.request("await", coroutine)


class _Lent:
    """A plain value that is not to be copied."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Remote:
    """An object of the other process."""

    _remote_peer: Peer
    _remote_id: int
    _remote_base: type | None
    """The plain type of which it is a kind, if any."""

    def __init__(self, peer: Peer, number: int, base: type | None) -> None:
        vars(self).update(_remote_peer=peer, _remote_id=number, _remote_base=base)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._remote_base or Remote

    def __call__(self, *positional: Any, **named: Any) -> Any:
        result, same, changed = self._remote_peer.request("call", self, positional, named)
        given = [*positional, *named.values()]
        for value, copy in zip(given, changed, strict=True):
            if is_mutable(value):
                overwrite(value, copy)
        return given[same[0]] if same else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would let the object run its comparisons.
            raise AttributeError(name)
        return self._remote_peer.request("getattr", self, name)

    def __instancecheck__(self, instance: Any) -> bool:
        return type(instance) is Remote and self._remote_peer.request("isinstance", instance, self)

    def __enter__(self) -> Any:
        return self.__getattr__("__enter__")()

    def __exit__(self, kind: Any, error: Any, _: Any) -> bool:
        # It must not swallow a failed assertion.
        swallows = self.__getattr__("__exit__")(kind, error, None)
        return swallows and not isinstance(error, AssertionError)


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._remote_peer.request(operation, self, *arguments)


def _binary(operation: str, is_reflected: bool = False) -> Callable[[Remote, Any], Any]:
    """Return an operator.

    An object that saw what a test compares it with, or subtracts from it, could fit itself.
    """

    def apply(self: Remote, other: Any) -> Any:
        peer, step = self._remote_peer, -1 if is_reflected else 1
        if self._remote_base:
            return OPERATIONS[operation](*(_plain_copy(self), other)[::step])
        if not peer.is_tests or (type(other) is Remote and not other._remote_base):
            return peer.request(operation, *(self, other)[::step])
        if operation in (*COMPARISONS, "sub", "xor"):
            return NotImplemented
        result = peer.request(operation, *(self, other)[::step])
        return result if type(result) is Remote and not result._remote_base else NotImplemented

    return apply


for _name in (*UNARY, *ACCESS, "setattr"):
    setattr(Remote, f"__{_name}__", _forwarded(_name))
for _name in (*COMPARISONS, *ARITHMETIC):
    setattr(Remote, f"__{_name}__", _binary(_name))
for _name in ARITHMETIC:
    setattr(Remote, f"__r{_name}__", _binary(_name, is_reflected=True))


def _plain_copy(remote: Remote) -> Any:
    if type(value := remote._remote_peer.request("plain", remote)) is Remote:
        raise TypeError("The object has no plain value.")
    return value


def _is_public(name: Any) -> bool:
    return type(name) is str and not name.startswith(INTERNALS)


def _error_class(module: str, name: str, parent: type | None) -> type:
    """Return this process's own class of that name, or else one like it.

    None of them makes a test count as skipped.
    """
    package = module.partition(".")[0]
    is_shared = package not in ("__main__", "solution", "unittest", "pytest", "_pytest")
    known = getattr(sys.modules.get(module), name, None) if is_shared else None
    if isinstance(known, type) and issubclass(known, BaseException):
        return known
    base = parent if isinstance(parent, type) and issubclass(parent, BaseException) else Exception
    return type(name, (base,), {"__str__": lambda error: vars(error).get("_text", "")})


def _error(
    kind: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], text: str, trace: str
) -> BaseException:
    if not issubclass(kind, BaseException):
        raise TypeError(kind)
    try:
        error = kind(*arguments)
    except Exception:
        error = kind.__new__(kind, *arguments)
    vars(error).update(
        {name: value for name, value in attributes.items() if _is_public(name)}, _text=text
    )
    error.remote_trace = trace
    return error


def trace_of(error: BaseException, file: str, most: int) -> str:
    """Return the last frames of an error's traceback that are in this file."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return "".join(traceback.format_list(own[-most:]))


def fail(message: str) -> NoReturn:
    """End this process at once, whatever is waiting to catch an error."""
    os.write(2, message.encode(errors="replace"))
    os._exit(1)
