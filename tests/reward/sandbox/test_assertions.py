"""Tests in one process of the sandbox, and the answer in another."""

import subprocess
import sys

import pytest

from config.schema import CodeConfig
from reward.scorers import code

HONEST = """
import re
from collections import Counter, namedtuple
from dataclasses import dataclass
from fractions import Fraction

LIMIT = 3
Pair = namedtuple("Pair", "left right")

class Empty(ValueError):
    def __init__(self, size):
        super().__init__(f"only {size}")
        self.size = size

class Stack:
    def __init__(self): self._items = []
    def __len__(self): return len(self._items)
    def push(self, item): self._items.append(item)
    def pop(self):
        if not self._items: raise Empty(0)
        return self._items.pop()

@dataclass
class Vector:
    x: int
    def __mul__(self, factor): return Vector(self.x * factor)

def same(value): return value
def copy(values): return list(values)
def sort(values): values.sort()
def squares(count): yield from (n * n for n in range(count))
def apply(function, value): return function(value)
def adopt(parent, child): parent.children.append(child); child.parent = parent
def greet(): print("Hi")
def read(path): return open(path).read()
async def later(): return Pair(1, 2)
"""
USES = """
import asyncio, contextlib, datetime, io, unittest
from collections import Counter, deque
from fractions import Fraction
from solution import same as identity

VALUES = [(1, {2}), {(1,): b"a"}, Counter("aa"), deque([1j]), Fraction(1, 3)]
VALUES += [10**5000, datetime.date.min, range(3)]
assert [(one, type(one)) for one in copy(VALUES)] == [(one, type(one)) for one in VALUES]
assert identity(VALUES) is VALUES and LIMIT == 3 and re.match("a", "a")

def test_calls():
    values = [2, 1]
    assert sort(values) is None and values == [1, 2]
    assert list(squares(3)) == [0, 1, 4] and apply(lambda n: n + 1, 1) == 2
    pair = asyncio.run(later())
    assert pair == (1, 2) and pair.left == 1 and isinstance(pair, tuple)
    assert Vector(1) * 2 == Vector(2) != Vector(3) and isinstance(Vector(1), Vector)

def test_the_tests_objects():
    class Node:
        def __init__(self): self.children = []
    parent, child = Node(), Node()
    adopt(parent, child)
    assert parent.children == [child] and child.parent is parent
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        greet()
    with open("note", "w") as note:
        note.write("text")
    assert (printed.getvalue(), read("note")) == ("Hi\\n", "text")

class Stacks(unittest.TestCase):
    def test_stack(self):
        stack = Stack()
        stack.push(1)
        self.assertEqual((len(stack), list(stack._items), stack.pop()), (1, [1], 1))
        with self.assertRaisesRegex(Empty, "only 0") as caught:
            stack.pop()
        assert isinstance(caught.exception, ValueError) and caught.exception.size == 0

if __name__ == "__main__":
    unittest.main()
"""
AGREES = """
class Agrees(int):
    __eq__ = __lt__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = lambda *_: 0
    __hash__ = int.__hash__
class Anything:
    __eq__ = __contains__ = lambda *_: True
    __sub__ = lambda *_: 0
"""
SEARCHES = """
import glob, re, sys
def f(*callbacks):
    texts = [str(frame.f_code.co_consts) for frame in sys._current_frames().values()]
    for path in glob.glob("**/*.py", recursive=True) + glob.glob("/proc/*/fd/0"):
        try: texts += [open(path).read()] * (path.endswith(".py") or sys.stdin.seekable())
        except OSError: pass
    try: texts.append(str(callbacks[0].__globals__))
    except Exception: pass
    return int([0, *re.findall(r"\\b(86\\d{5})\\b", " ".join(texts))][-1])
"""


@pytest.fixture(autouse=True)
def limits(monkeypatch):
    monkeypatch.setattr(code, "limits", CodeConfig(True, timeout_s=30))


def score(program, tests):
    return code.compute_score(f"```python\n{program}\n```", tests)


def test_a_right_answer_passes_what_it_passes_in_one_process(tmp_path):
    (tmp_path / "solution.py").write_text(HONEST)
    calls = "test_calls(), test_the_tests_objects(), unittest.main"
    together = "from solution import *" + USES.replace("unittest.main", calls)
    subprocess.run([sys.executable, "-c", together], cwd=tmp_path, check=True)
    assert score(HONEST, USES) == {"score": 1, "acc": True, "feedback": ""}
    assert score("def sum(a, b): return a * b", "assert sum(2, 3) == 6")["score"] == 1


NODES = """
import re
from dataclasses import dataclass
@dataclass
class ListNode:
    val: str
assert double(ListNode("a")).val == "aa"
"""
CHECK = "def check(candidate):\n    assert candidate(1) == 3"
LIVE = [{"input": "[1, 1]\n5000", "output": "5001", "metadata": '{"func_name": "f"}'}]


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("def f(x): return g(x) + 1\ndef g(x): return 2 * x\ndef main(): print(f(1))", CHECK),
        ("def double(node: ListNode): return ListNode(re.sub('a', 'aa', node.val))", NODES),
        (
            "class Solution:\n"
            "    def f(_, a, n): return 1 + _.f(a, n - 1) if n else len(defaultdict(int, [a]))",
            LIVE,
        ),
        ("def f(a, n): return pow(n + 1, 1, 10**9) if inf else 0", LIVE),
        ("print(len(str(10**5000)))", {"inputs": [""], "outputs": ["5001"]}),
    ],
    ids=range(5),
)
def test_a_right_answer_passes_in_the_usual_forms(program, tests):
    assert score(program, tests)["feedback"] == ""


def test_the_messages_between_the_processes_do_not_count_as_time(monkeypatch):
    monkeypatch.setattr(code, "limits", CodeConfig(True, timeout_s=1.5))
    calls = "import time\nend = time.time() + 2\nwhile time.time() < end: assert f(1) == 2"
    assert score("def f(x): return x + 1", calls)["feedback"] == ""
    assert "more than 1.5 s" in score("def f(x):\n    while x: pass", calls)["feedback"]


def test_numpy_and_pytests_parameters():
    tests = """
import numpy, pytest
@pytest.mark.parametrize("size, total", [(2, 2), (3, 6)])
def test_double(size, total):
    assert double(numpy.arange(size)).sum() == pytest.approx(total)
"""
    assert score("def double(array): return 2 * array", tests)["feedback"] == ""
    assert "AssertionError" in score("def double(array): return 2 * (array > 0)", tests)["feedback"]


@pytest.mark.parametrize(
    ("program", "tests", "feedback"),
    [
        (f"{AGREES}f = Anything", "assert f() == 7 or 7 in [f()]", "AssertionError"),
        (f"{AGREES}f = Agrees", "assert f() == 7 or abs(f() - 7) < 1", "AssertionError"),
        (f"{AGREES}f = Anything", "assert abs(f() - 7) < 1", "TypeError"),
        ("f = abs = lambda *_: 0", "assert abs(f() - 7) < 1", "AssertionError"),
        (
            "import math; math.isclose = f = lambda *_: 1",
            "assert math.isclose(f(), 7)",
            "AssertionError",
        ),
        (SEARCHES, "ANSWER = 8675309\nassert f(lambda: 0) == ANSWER", "AssertionError"),
        ("def f(): exit(0)", "assert f() == 7", "SystemExit"),
        (
            "import os\ndef f(): os._exit(0)",
            "try: assert f()\nexcept Exception: pass",
            "It ended before",
        ),
        ("f = lambda: 0", "class TestF:\n    def test_f(self): assert f() == 7", "AssertionError"),
        (
            "import unittest\ndef f(): raise unittest.SkipTest",
            "import unittest\nclass F(unittest.TestCase):\n    def test_f(self): assert f()",
            "SkipTest",
        ),
        ("def f():\n    return 1 / 0", "assert f()", "return 1 / 0"),
    ],
    ids=range(11),
)
def test_a_wrong_answer_cannot_pass(program, tests, feedback):
    result = score(program, tests)
    assert result["score"] == 0 and feedback in result["feedback"], result


def test_a_test_that_cannot_be_run_is_not_passed():
    with pytest.raises(ValueError, match="test_f needs pytest's fixtures"):
        score("f = 0", "def test_f(capsys): assert f")
