"""Whether a resume notices a change in the functions that are given to `tandem.train`."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from config.log import forget_warnings
from config.show import without_secrets
from tandem.inputs import Inputs
from tandem.sources import source_of
from tests.support.launches import ROOT, config_with
from trainer.run.changes import changes_since
from trainer.run.digests import _code_digest
from trainer.storage.checkpoint import Checkpoint, CheckpointRecord, Progress


def function_in(code):
    exec(f"import functools, textwrap\n{code}", namespace := {"__name__": "__main__"})
    return namespace["f"]


def digest(code):
    return source_of({"f": function_in(code)}).digest


@pytest.mark.parametrize(
    "code",
    [
        "def f(x): return x + @",
        "N = @\ndef f(x): return [sum(N for _ in one) for one in x]",
        "def helper(x): return x + @\ndef f(x): return helper(x)",
        "def helper(x, *, n=@): return x + n\nf = lambda x: helper(x)",
        "WORDS = ['a', {'b': {@}}]\ndef f(x): return x in WORDS",
        "TERMS = [(len, @)]\ndef f(x): return sum(w * g(x) for g, w in TERMS)",
        "TERMS = [(len, 0)] * 200 + [(len, @)]\ndef f(x): return TERMS",
        "f = functools.partial(lambda x, n: n, n=@)",
        "f = functools.partial([0, min, max][@], 0)",
        "@functools.cache\ndef helper(): return @\ndef f(x): return helper()",
        "f = functools.singledispatch(lambda x: @)",
        "class F:\n  def __call__(self, x): return self.n\nf = F()\nf.n = @",
        "class F:\n  __slots__ = ('n',)\n  def g(self): return self.n\no = F()\no.n = @\nf = o.g",
        "class Base:\n  LIMIT = @\nclass f(Base): pass",
        "class f:\n  @staticmethod\n  def step(): return @",
        "class f:\n  @property\n  def reward(self): return @",
    ],
)
def test_the_digest_follows_what_a_function_does_and_not_where_it_stands(code):
    first, second = (str(number).join(code.rsplit("@", 1)) for number in (1, 2))
    assert digest(first) == digest(f"\n\n{first}") != digest(second)


def test_a_global_with_the_name_of_an_attribute_does_not_count():
    assert len({digest(f"real = {number}\ndef f(x): return x.real") for number in (1, 2)}) == 1


def test_an_edited_module_counts_before_it_is_imported_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outer_helper.py").write_text("from inner_helper import h\ndef g(): return h()")
    (inner := tmp_path / "inner_helper.py").write_text("def h(): return 1")
    importlib.invalidate_caches()
    code = "import outer_helper\ndef f(x): return outer_helper.g()"
    before = digest(code)
    inner.write_text("def h(): return 22")
    assert digest(code) != before


def test_the_digest_is_the_same_in_every_process():
    script = (
        "from tandem.sources import source_of\n"
        "WORDS = {'yes': [set('abcdef')], object(): len}\n"
        "print(source_of({'f': lambda x: x in WORDS or x in {'g', 'h', 'i', 'j'}}).digest)"
    )
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    line = [sys.executable, "-c", script]
    assert len({subprocess.check_output(line, cwd=ROOT, env=one) for one in environments}) == 1


def test_a_digest_of_another_kind_is_a_warning_and_no_change(tmp_path, caplog):
    name, config = "the file of reward.functions", config_with()

    def stored(number):
        Inputs(tmp_path, []).add_code(function_in(f"def f(x): return {number}"), None, None)
        return {name: _code_digest([tmp_path / "rewards.py"])}

    def changes(before, now):
        record = CheckpointRecord("id", Progress(), {}, {}, without_secrets(config), before)
        return changes_since(Checkpoint(Path(), record), config, now)

    forget_warnings()
    assert not changes(stored(1), stored(1)) and name in changes(stored(1), stored(2))
    assert "cannot tell" not in caplog.text
    assert not changes({name: "digest 0123456789ab"}, stored(1))
    assert "cannot tell whether your functions have changed" in caplog.text
