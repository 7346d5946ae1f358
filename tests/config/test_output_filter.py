"""What a process and its children print, read from the files that a batch job would leave."""

import os
import subprocess
import sys

from tests.support.launches import ROOT, on_a_terminal, wait_until

KEY = "made-up-0sesame0-of-the-job"
START = f"""
import ctypes, os, subprocess, sys, time
sys.path.insert(0, {str(ROOT)!r})
from config.secrets import remember
from config.output_filter import filtered_output
remember("1sesame1")
key = os.environ.get("JUDGE_KEY", "").encode()
with filtered_output():
"""


def start(body, **streams):
    return subprocess.Popen(
        [sys.executable, "-c", START + body], env=os.environ | {"JUDGE_KEY": KEY}, **streams
    )


def test_no_writer_gets_a_secret_through_and_nothing_else_changes(tmp_path):
    body = """
    print("python 1sesame1", flush=True)
    os.write(2, b"pieces " + key[:12]); time.sleep(0.02); os.write(2, key[12:] + b"\\n")
    subprocess.run("echo child $JUDGE_KEY; echo error $JUDGE_KEY >&2", shell=True)
    os.write(1, (b"\\xff " + key + b" ") * 50_000 + b"\\n")
    lingering = subprocess.Popen(["sleep", "20"])
    print("unfinished", end="")
print(" line")
lingering.kill()
"""
    with (tmp_path / "log").open("wb") as log:
        assert start(body, stdout=log, stderr=log).wait(15) == 0
    assert (tmp_path / "log").read_bytes().splitlines() == [
        *(b"%s <hidden>" % writer for writer in (b"python", b"pieces", b"child", b"error")),
        b"\xff <hidden> " * 50_000,
        b"unfinished line",
    ]


def test_the_streams_stay_apart_and_keep_the_last_words_of_a_crash(tmp_path):
    body = "    os.write(1, b'out\\n'); os.write(2, b'last words: ' + key); os.kill(os.getpid(), 9)"
    with (tmp_path / "out").open("wb") as out, (tmp_path / "err").open("wb") as err:
        assert start(body, stdout=out, stderr=err).wait(15) == -9
    expected = ["out\n", "last words: <hidden>"]
    wait_until(lambda: [(tmp_path / name).read_text() for name in ("out", "err")] == expected, 10)


def test_a_terminal_stays_a_terminal():
    assert (
        on_a_terminal([sys.executable, "-c", START + "    print(os.isatty(1))"]).strip() == "True"
    )
