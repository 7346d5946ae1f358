"""Run a program that a model wrote. docs/rewards.md says what the limits do and do not stop."""

import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from config.findings import Finding
from config.schema import CodeConfig
from tandem_internal.child import kill_group
from tandem_internal.machine import STOP_SIGNALS

HERE = Path(__file__).parent
HARNESS_FILES = "assertions.py", "remote_objects.py", "plain_data.py"
# The folder is on the path only until the harness is imported, since the answer may write there.
HARNESS = """
import sys
sys.dont_write_bytecode = True
sys.path.insert(0, ".")
from harness.assertions import main
del sys.path[0]
main(sys.argv[1], int(sys.argv[2]))
"""
SYSTEM_PATHS = (
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/passwd", "/sys/devices/system/cpu", "/nix/store"),
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/dev/urandom", "/dev/random"),
)
STDERR_TAIL_BYTES = 1500
MOST_TIMEOUTS = 5
"""Assertions keep their own time, without that of their messages. With it, they may take this many
times as long."""
PROBE = """
import os, socket
def may_list(folder):
    try:
        return bool(os.listdir(folder))
    except OSError:
        return False
is_isolated = socket.if_nameindex() == [(1, "lo")] and os.getpid() < 3
print(is_isolated, may_list("/"), os.access("/", os.W_OK, effective_ids=True))
"""


@dataclass(frozen=True)
class Outcome:
    """What a program printed, and whether it failed."""

    output: str
    fault: str | None
    """Why the program failed, as a message for the model, or None if it succeeded."""
    was_stopped: bool = False
    """Whether it has died of a signal that a scheduler sends to a whole job."""


def run_program(source: str, stdin: str, limits: CodeConfig) -> Outcome:
    """Run Python source in a temporary folder, within the limits, and with few variables."""
    return _unless_stopped(lambda: _run_program(source, stdin, limits, _readable_paths()))


def run_assertions(answer: dict[str, Any], tests: dict[str, Any], limits: CodeConfig) -> Outcome:
    """Run an answer and its tests in a process each, and return the outcome of the tests.

    See assertions.py.
    """
    files = {f"harness/{name}": (HERE / name).read_text("utf-8") for name in HARNESS_FILES}
    tests = tests | {"timeout_s": limits.timeout_s}
    limits = replace(limits, timeout_s=MOST_TIMEOUTS * limits.timeout_s)

    def run() -> Outcome:
        ends = socket.socketpair()
        with ends[0], ends[1], _folder(files | {"program.py": HARNESS}) as folder:
            start = functools.partial(_started, folder, limits=limits, readable=_readable_paths())
            with (
                start(json.dumps(answer), side="answer", connection=ends[0]),
                start(json.dumps(tests), side="tests", connection=ends[1]) as wait,
            ):
                return wait()

    return _unless_stopped(run)


def _unless_stopped(run: Callable[[], Outcome]) -> Outcome:
    """Run once more after a stop signal, which is meant for the job and is no fault of the code."""
    outcome = run()
    return run() if outcome.was_stopped else outcome


def _run_program(
    source: str, stdin: str, limits: CodeConfig, readable: Sequence[str] | None
) -> Outcome:
    with (
        _folder({"program.py": source}) as folder,
        _started(folder, stdin, limits, readable) as wait,
    ):
        return wait()


@functools.cache
def _readable_paths() -> list[str] | None:
    """Return what a program needs to read, or None if this Python does not run with so little."""
    prefixes = "/", "/usr", "/usr/local", sys.prefix, sys.base_prefix
    names = "bin", "lib", "lib64", "share", "pyvenv.cfg"
    paths = [*(f"{prefix}/{name}" for prefix in prefixes for name in names), *SYSTEM_PATHS]
    paths += filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    probe = functools.partial(
        _run_program, "import ctypes, decimal, hashlib, numpy", "", CodeConfig(timeout_s=60)
    )
    return None if probe(paths).fault and not probe(None).fault else paths


@contextmanager
def _folder(files: dict[str, str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="tandem-code-", ignore_cleanup_errors=True) as folder:
        for name, text in files.items():
            # The program may run as another user, so the modes must not depend on the umask.
            file = Path(folder, name)
            if not file.parent.exists():
                file.parent.mkdir()
                file.parent.chmod(0o755)
            file.write_bytes(text.encode(errors="replace"))
            file.chmod(0o644)
        yield folder


@contextmanager
def _started(
    folder: str,
    stdin: str,
    limits: CodeConfig,
    readable: Sequence[str] | None,
    side: str = "",
    connection: socket.socket | None = None,
) -> Iterator[Callable[[], Outcome]]:
    """Start the folder's program, and give a function that waits for it.

    The program takes over the `connection`.
    """

    def wait() -> Outcome:
        try:
            status = process.wait(limits.timeout_s)
        except subprocess.TimeoutExpired:
            status = None
        printed = os.pread(output.fileno(), limits.max_output_bytes, 0)
        start = max(0, os.fstat(errors.fileno()).st_size - STDERR_TAIL_BYTES)
        tail = os.pread(errors.fileno(), STDERR_TAIL_BYTES, start)
        stderr = tail.decode(errors="replace").replace(f"{folder}/", "")
        fault = _fault(status, len(printed), stderr.strip(), limits)
        was_stopped = any(status in (-number, 128 + number) for number in STOP_SIGNALS)
        return Outcome(printed.decode(errors="replace"), fault, was_stopped)

    # Unlike pipes, files never block the program, and its limit on file sizes bounds its output.
    with (
        tempfile.TemporaryFile() as input_file,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        input_file.write(stdin.encode(errors="replace"))
        input_file.seek(0)
        variables = {"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        if "LD_LIBRARY_PATH" in os.environ:
            variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        jail = [
            sys.executable,
            "-I",
            "-S",
            str(HERE / "jail.py"),
            json.dumps(vars(limits)),
            json.dumps(readable),
        ]
        process = subprocess.Popen(
            [*jail, side, str(connection.fileno())] if connection else jail,
            stdin=input_file,
            stdout=output,
            stderr=errors,
            pass_fds=[connection.fileno()] if connection else [],
            cwd=folder,
            env=variables,
            start_new_session=True,
        )
        try:
            # While this copy is open, the other side could not notice that the program has ended.
            if connection:
                connection.close()
            yield wait
        finally:
            kill_group(process)


def _fault(status: int | None, output_bytes: int, stderr: str, limits: CodeConfig) -> str | None:
    if status is None:
        return f"It ran for more than {limits.timeout_s:g} s."
    if output_bytes >= limits.max_output_bytes:
        return f"It reached the limit of {limits.max_output_bytes:,} bytes of output."
    if not status:
        return None
    if stderr.endswith("MemoryError"):
        return f"It needed more than {limits.memory_mb} MiB of memory."
    return stderr or f"It ended with status {status if status > 0 else 128 - status}."


def protection_finding(limits: CodeConfig) -> Finding:
    """Run a probe in the sandbox, and report how much isolation this machine allows."""
    outcome = run_program(PROBE, "", limits)
    if outcome.fault:
        return Finding(
            "sandbox",
            "fail",
            f"Even an empty program fails: {outcome.fault.splitlines()[-1]} Raise the limits "
            "under reward.code_execution.",
        )
    is_isolated, sees_files, is_root = (word == "True" for word in outcome.output.split())
    possible_gaps = {
        "can reach the network and signal your processes, as this machine allows no user "
        "namespaces": not is_isolated,
        "can read your files, the data's answers among them, as Landlock cannot be used "
        "here": sees_files,
        "can change root's files, as root alone can read this Python": sees_files and is_root,
    }
    if gaps := [gap for gap, is_open in possible_gaps.items() if is_open]:
        return Finding(
            "sandbox",
            "warn",
            f"The model's code {', and '.join(gaps)}. Run in a disposable container.",
        )
    return Finding(
        "sandbox", "pass", "The model's code runs without network or your files, within its limits."
    )
