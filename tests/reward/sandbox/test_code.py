"""Real programs in the real sandbox."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from config.schema import CodeConfig, RewardConfig
from reward.client import RewardClient
from reward.sandbox import protection_finding, run_program
from reward.scorers import code
from tests.support.launches import ROOT, wait_until

LIMITS = CodeConfig(True, timeout_s=5, memory_mb=256, max_processes=4, max_output_bytes=10_000)
ADD, SUM = "def add(a, b):\n    return a + b\n", "print(sum(map(int, input().split())))"
STDIN = {"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10"]}
CALLS = {"fn_name": "add", "inputs": [[1, 2], [[1], [2]]], "outputs": [3, [1, 2]]}
needs_namespaces = pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare -Upnf true"], capture_output=True).returncode != 0,
    reason="this machine allows no user namespaces",
)


def returns(*values):
    return {"fn_name": "f", "inputs": [[]] * len(values), "outputs": list(values)}


@pytest.mark.parametrize(
    ("program", "tests", "feedback"),
    [
        (SUM, STDIN, ""),
        (f"{SUM}\nexit()", json.dumps([{"input": "1 2", "output": "3"}]), ""),
        ("print(1 / 3, 'é')", {"inputs": [""], "outputs": ["0.3333333 é"]}, ""),
        ("print(10**20 + 1)", {"inputs": [""], "outputs": [str(10**20)]}, "It gave"),
        ("print(3)", STDIN, "input:\n5 5\nIt gave:\n3\nThe right result is:\n10"),
        ("print(3); 1 / 0", STDIN, 'File "program.py", line 1'),
        ("print(3", STDIN, "SyntaxError"),
        (f"{ADD}print('noise')", CALLS, ""),
        ("def add(a, b): return 3", CALLS, "The right result is:\n[1, 2]"),
        (
            "class Solution:\n    def add(self, a: List[int], b): return (a[0], b)",
            [{"input": '[1]\n"x"', "output": '[1, "x"]', "metadata": '{"func_name": "add"}'}],
            "",
        ),
        (ADD, ["assert add(1, 2) == 3", "assert add(0, 0) == 0"], ""),
        (ADD, ["assert add(1, 2) == 3", "assert add(1, 1) == 3"], "assert add(1, 1) == 3"),
        (
            ADD,
            "from solution import add\ndef test_one():\n    assert add(1, 1) == 3",
            "AssertionError",
        ),
        (ADD, "def check(candidate):\n    assert candidate(1, 1) == 2", ""),
        (ADD, "def check(candidate):\n    assert candidate(1, 1) == 3", "AssertionError"),
        ("import os; os._exit(0)", ["assert False"], "It ended before they had run"),
        ("def f(): exit()", returns(""), "It ended before f had returned"),
        ("def f(): return 5", returns([5], [5]), ""),
        ("def f(): return 5", returns([5], [5, 6]), "It gave:\n5\nThe right result is:\n[5]"),
        ("def f(): return []", [{"input": "", "output": "[[]]", "fn_name": "f"}], "It gave"),
        ("def f(): return [1]", returns([True]), "It gave"),
        ("def f(): return 0.1 + 0.2", returns(0.3), ""),
        (
            "print(open(0).read(), open('/dev/null').read())",
            {"inputs": ["a"], "outputs": ["a"]},
            "",
        ),
    ],
)
def test_answers(monkeypatch, program, tests, feedback):
    monkeypatch.setattr(code, "limits", LIMITS)
    result = code.compute_score(
        f"<think>```python\nno\n```</think>So:\n```python\n{program}\n```\nDone.", tests
    )
    assert (result["score"], feedback in result["feedback"]) == (float(not feedback), True), result


def test_it_is_off_until_it_is_turned_on(tmp_path):
    answer = f"```\n{SUM}\n```"
    samples = [
        {"data_source": "taco", "solution_str": text, "ground_truth": truth, "extra_info": {}}
        for text, truth in (
            (answer, STDIN),
            ("It is 3.", STDIN),
            (answer, {"inputs": [], "outputs": []}),
            (answer, "3"),
        )
    ]
    with RewardClient(RewardConfig(num_workers=1)) as pool:
        assert all("reward.code_execution.enable=true" in result for result in pool.score(samples))
    with RewardClient(RewardConfig(num_workers=1, code_execution=LIMITS)) as pool:
        right, no_code, no_tests, no_assertion = pool.score(samples)
    assert (right["score"], no_code["score"]) == (1, 0)
    assert "holds no test" in no_tests and "nor Python with assertions" in no_assertion


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        ("bytearray(2**29)", "more than 256 MiB"),
        ("while True: print('x' * 99)", "limit of 10,000 bytes"),
        ("open('big', 'wb').write(bytes(2**20))", "File too large"),
        ("import ctypes; ctypes.string_at(0)", "status 139"),
    ],
)
def test_limits(program, fault):
    assert fault in run_program(program, "", LIMITS).fault


def test_a_slow_program_ends_with_its_children():
    def sleepers():
        return [
            child
            for child in psutil.process_iter(["cmdline"])
            if child.info["cmdline"] == ["sleep", "61.2345"]
        ]

    program = (
        "import subprocess, time; subprocess.Popen(['sleep', '61.2345']); print('on', flush=True); "
        "time.sleep(60)"
    )
    outcome = run_program(program, "", CodeConfig(timeout_s=1.5))
    assert (outcome.output, outcome.fault) == ("on\n", "It ran for more than 1.5 s.")
    wait_until(lambda: not sleepers(), timeout_s=5)


def test_it_has_a_folder_of_its_own_and_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    outcome = run_program(
        "import os; open('f', 'w'); print(os.getcwd(), os.listdir(), os.environ)", "", LIMITS
    )
    assert outcome.fault is None and "hunter2" not in outcome.output and "'f'" in outcome.output
    assert not Path(outcome.output.split()[0]).exists()


def test_it_cannot_read_the_data_or_the_keys_of_the_scoring_process(tmp_path):
    if "Landlock" in protection_finding(LIMITS).text:
        pytest.skip("this kernel has no Landlock")
    (tmp_path / "answers").write_text("42")
    for path in (tmp_path / "answers", f"/proc/{psutil.Process().pid}/cmdline"):
        assert "PermissionError" in run_program(f"open('{path}').read()", "", LIMITS).fault


@needs_namespaces
def test_isolation():
    with socket.create_server(("127.0.0.1", 0)) as server:
        outcome = run_program(
            f"import socket; socket.create_connection({server.getsockname()})", "", LIMITS
        )
    assert "Network is unreachable" in outcome.fault
    assert (
        "PermissionError"
        in run_program(f"open('/proc/{psutil.Process().pid}/environ').read()", "", LIMITS).fault
    )
    forks = (
        "import os, time\n"
        "for n in range(20):\n"
        "    os.fork() or time.sleep(9)\n"
        "    print(n + 2, flush=True)"
    )
    outcome = run_program(forks, "", LIMITS)
    assert (outcome.output.split()[-1], "BlockingIOError" in outcome.fault) == ("4", True)
    assert "reach the network" not in protection_finding(LIMITS).text


@needs_namespaces
def test_without_user_namespaces_it_still_runs_and_the_doctor_warns():
    program = (
        "from config.schema import CodeConfig; from reward.sandbox import *; "
        "print(run_program('print(6 * 7)', '', CodeConfig()).output, "
        "protection_finding(CodeConfig()))"
    )
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$0" -c "$1"'
    done = subprocess.run(
        ["unshare", "-Ur", "sh", "-c", forbid, sys.executable, program],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if "max_user_namespaces" in done.stderr:
        pytest.skip("this machine does not let a namespace lower that limit")
    assert done.stdout.startswith("42\n") and "can reach the network" in done.stdout, done.stderr
