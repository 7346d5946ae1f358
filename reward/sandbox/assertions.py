"""Run an answer, or the assertions that test it.

This file runs in the sandbox, once for each of the two.

Only the tests' process has the expected values, and its exit status is the verdict.
"""

import ast
import builtins
import ctypes
import inspect
import itertools
import json
import linecache
import os
import sys
import threading
import time
import traceback
from types import ModuleType
from typing import Any

from .remote_objects import ANSWER_FILE, TESTS_FILE, Peer, fail, trace_of

PR_SET_DUMPABLE = 4
FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
MESSAGE_S = 0.001
"""The time that is allowed for each message between the two processes, on a busy machine."""


def main(side: str, descriptor: int) -> None:
    """Read the task from standard input, and run the side of the `answer` or of the `tests`."""
    if side == "tests":  # Other processes of this user then cannot read its memory or its input.
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    task, peer = json.load(sys.stdin), Peer(descriptor, is_tests=side == "tests")
    if side == "answer":
        # This side then answers requests until the tests' process has ended.
        peer.send("result", _Answer(**task))
        peer.serve()
    # A test could catch an alarm's exception, but not a thread that ends the process.
    threading.Thread(target=_keep_time, args=(peer, task.pop("timeout_s")), daemon=True).start()
    try:
        _run_tests(peer.serve(), **task)
    except BaseException as error:
        lines = [trace_of(error, TESTS_FILE, most=3), str(vars(error).get("remote_trace", ""))]
        fail("".join([*lines, *traceback.format_exception_only(error)]))
    os._exit(0)


def _keep_time(peer: Peer, timeout_s: float) -> None:
    """End the tests at their limit.

    In one process a call would cost nothing, so the messages do not count.
    """
    start = time.monotonic()
    while (left_s := start + timeout_s + MESSAGE_S * peer.received - time.monotonic()) > 0:
        time.sleep(left_s)
    fail(f"It ran for more than {timeout_s:g} s.")


def _module(name: str, prelude: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    exec(prelude, vars(module))
    return module


def _execute(source: str, tree: ast.Module, file: str, module: ModuleType) -> None:
    # No such file exists, so a traceback finds its lines here.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(tree, file, "exec"), vars(module))


class _Answer:
    """The answer's code, which runs only when the tests are ready."""

    def __init__(self, source: str, prelude: str) -> None:
        self._source, self._module = source, _module("solution", prelude)

    def load(self) -> list[str]:
        """Run the code, and return the names that it has defined."""
        before = dict(vars(self._module))
        _execute(self._source, ast.parse(self._source, ANSWER_FILE), ANSWER_FILE, self._module)
        return [
            name
            for name, value in vars(self._module).items()
            if before.get(name, before) is not value
        ]

    def get(self, name: str) -> Any:
        return getattr(self._module, name)


def _run_tests(
    answer: Any, source: str, prelude: str, entry: str | None, skipped: list[str]
) -> None:
    """Run the tests' statements, and then their test functions.

    `entry` is what to pass to HumanEval's `check`.
    """
    tree, defined, used = ast.parse(source), answer.load(), set()
    # Such a call would end the process, and the tests that it would find are run below.
    tree.body = [statement for statement in tree.body if not _starts_runner(statement)]

    def get(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        used.add(name)
        return answer.get(name)

    tests, solution = _module("__main__", prelude), _module("solution", "")
    taken = _taken_names(tree, vars(tests), may_shadow=entry is None) & set(defined)
    vars(solution).update(__getattr__=get, __all__=list(taken))
    vars(tests).update({name: get(name) for name in taken})
    _execute(source, tree, TESTS_FILE, tests)
    if entry is not None:
        tests.check(get(entry))
    for statement in tree.body:
        if isinstance(statement, ast.ClassDef):
            _run_class(getattr(tests, statement.name))
        elif isinstance(statement, FUNCTION) and statement.name not in skipped:
            _run_function(statement.name, getattr(tests, statement.name))
    if not used:
        raise NameError("The answer defines nothing that the tests use.")


def _starts_runner(statement: ast.stmt) -> bool:
    calls = (ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call))
    runners = "unittest.main", "pytest.main"
    return isinstance(statement, ast.If | ast.Expr) and any(name in runners for name in calls)


def _taken_names(tree: ast.Module, given: dict[str, Any], may_shadow: bool) -> set[str]:
    """Return the names that the tests may take from the answer.

    An answer must not replace `abs` or `math` in them. But a task may ask for a function named
    `sum`.
    """
    nodes = list(ast.walk(tree))
    read = {
        node.id for node in nodes if isinstance(node, ast.Name) and not node.id.startswith("__")
    }
    bound = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    bound |= {getattr(node, field, None) for node in nodes for field in ("name", "asname", "arg")}  # type: ignore[misc]
    read -= {name for name, value in given.items() if isinstance(value, ModuleType)}
    own = read - vars(builtins).keys()
    imports_answer = (
        any(getattr(node, "module", None) == "solution" for node in nodes) or "solution" in bound
    )
    return read if may_shadow and not imports_answer and not own - bound else own


def _run_class(kind: type) -> None:
    if (unittest := sys.modules.get("unittest")) and issubclass(kind, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult())
        for _, report in [*result.errors, *result.failures]:
            fail(report)
    elif kind.__name__.startswith("Test"):
        for name in filter(lambda name: name.startswith("test"), dir(kind)):
            instance = kind()
            method = getattr(instance, name)
            if set_up := getattr(instance, "setup_method", None):
                set_up(*[method][: len(inspect.signature(set_up).parameters)])
            _run_function(name, method)


def _run_function(name: str, function: Any) -> None:
    """Call a test function, with each combination of what pytest's `parametrize` gives it."""
    marks = getattr(function, "pytestmark", ())
    if not name.startswith("test") or any(mark.name in ("skip", "xfail") for mark in marks):
        return
    choices = [_parameters(*mark.args) for mark in marks if mark.name == "parametrize"]
    for combination in itertools.product(*choices):
        result = function(
            **{name: value for choice in combination for name, value in choice.items()}
        )
        if inspect.iscoroutine(result):
            import asyncio

            asyncio.run(result)


def _parameters(names: Any, rows: Any) -> list[dict[str, Any]]:
    names = names.replace(",", " ").split() if isinstance(names, str) else names
    rows = [
        row.values if hasattr(row, "marks") else [row] if len(names) == 1 else row for row in rows
    ]
    return [dict(zip(names, row, strict=True)) for row in rows]
