"""Read a ground truth of assertions, and find what it and an answer need of each other."""

import ast
import re
from contextlib import suppress
from typing import Any


def task_of(tests: str, code: str) -> tuple[dict[str, Any], str]:
    """Return what the tests' process is to run, and the part of them that the answer may use."""
    if not re.search(r"assert|raise", tests):
        raise ValueError(
            "The ground truth is neither JSON with inputs and outputs, nor Python with assertions."
        )
    tree = ast.parse(tests, "the ground truth")
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    # HumanEval leaves the call of `check` to its harness.
    needs_entry = re.search(r"(?m)^def check\(", tests) and "check" not in called
    task = {
        "source": tests,
        "entry": _entry(code) if needs_entry else None,
        "skipped": _helpers(tree, called),
    }
    return task, _shared(tree, code)


def _entry(code: str) -> str:
    """Return the function that was asked for: the last that takes arguments and is no helper."""
    functions = []
    # Running it will say what is wrong.
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        functions = [node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
    functions = [own for own in functions if own.args.args or own.args.vararg] or functions
    helpers = {
        node.id
        for own in functions
        for node in ast.walk(own)
        if isinstance(node, ast.Name) and node.id != own.name
    }
    names = [own.name for own in functions]
    return ([name for name in names if name not in helpers] or names or ["candidate"])[-1]


def _helpers(tree: ast.Module, called: set[str]) -> list[str]:
    """Return the test functions that the tests call themselves.

    Raise if another one cannot be called.
    """
    functions = [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test")
    ]
    needy = [
        own.name
        for own in functions
        if len(own.args.args) > len(own.args.defaults) and not own.decorator_list
    ]
    if uncalled := set(needy) - called:
        raise ValueError(
            f"The ground truth's {min(uncalled)} needs pytest's fixtures, which the scorer does "
            "not have."
        )
    return needy


def _shared(tree: ast.Module, code: str) -> str:
    """Return those of the tests' imports and classes, such as `ListNode`, that the answer names."""
    wanted = set(re.findall(r"\w+", code)) - set(re.findall(r"(?m)^(?:class|def) (\w+)", code))
    nodes = [
        node for node in tree.body if isinstance(node, ast.ClassDef) and node.name.endswith("Node")
    ]
    classes = "\n".join(ast.unparse(node) for node in nodes if node.name in wanted)
    wanted |= set(re.findall(r"\w+", classes))
    imports = [
        ast.unparse(node)
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom)
        and not re.search(r"\b(solution|__future__)\b", ast.unparse(node))
        and any(
            (own.asname or own.name).partition(".")[0] in wanted or own.name == "*"
            for own in node.names
        )
    ]
    return "\n".join([*imports, classes])
