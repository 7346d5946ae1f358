import re
import sys

import pytest

from tests.support.launches import on_a_terminal
from trainer.console.bars import is_terminal
from trainer.console.headlines import compact_line

BUSY = """
import threading
from trainer.console.bars import bar, print_line

def print_lines():
    for n in range(3000):
        print_line(f"<[/bold] :smile: {n}>")

printer = threading.Thread(target=print_lines)
printer.start()
while printer.is_alive():
    with bar("work") as show, bar("more"):
        show(0.5)
"""


def test_another_thread_prints_whole_lines_while_bars_come_and_go():
    shown = on_a_terminal([sys.executable, "-c", BUSY])
    assert re.findall(r"<\[/bold] :smile: (\d+)>", shown) == [str(number) for number in range(3000)]
    # What is left of a line is what follows its last erasure.
    left = [
        re.sub(r"\x1b\[[?\d;]*\w|\r", "", line.rpartition("\x1b[2K")[2])
        for line in shown.split("\n")
    ]
    assert [line for line in left if ":smile:" in line and not re.fullmatch(r"<[^>]*>", line)] == []


@pytest.mark.parametrize(
    ("stdout", "stderr", "term", "expected"),
    [
        (True, True, "xterm", True),
        (False, True, "xterm", False),
        (True, False, "xterm", False),
        (True, True, "dumb", False),
    ],
)
def test_bars_need_both_streams_on_a_capable_terminal(
    monkeypatch, capsys, stdout, stderr, term, expected
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: stdout)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: stderr)
    monkeypatch.setenv("TERM", term)
    assert is_terminal() == expected


def test_the_line_of_an_sft_step():
    metrics = {
        "train/loss": 1.23456,
        "val/loss": 2,
        "timing_s/step": 120,
        "perf/total_num_tokens": 2.4e6,
    }
    assert (
        " ".join(compact_line(7, metrics).split())
        == "step 7 loss 1.23 20,000 tokens/s 2.0 min | val loss 2"
    )
