"""Run a program that a model wrote. The limits contain accidents; docs/rewards.md says what they do not stop."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from config.findings import Finding
from config.schema import CodeConfig
from config.system.spawn import kill_group

JAIL = Path(__file__).with_name("jail.py")
STDERR_TAIL_BYTES = 1500
PROBE = """
import os, socket
print(socket.if_nameindex() == [(1, "lo")] and os.getpid() < 3, os.access("/", os.W_OK, effective_ids=True))
"""


@dataclass(frozen=True)
class Outcome:
    """What a program printed, and whether it failed."""

    output: str
    fault: str | None
    """Why the program failed, as a message for the model, or None if it succeeded."""


def run_program(source: str, stdin: str, limits: CodeConfig) -> Outcome:
    """Run Python source in a temporary folder, within the limits, and with a minimal environment."""
    with (
        tempfile.TemporaryDirectory(prefix="tandem-code-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as input_file,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        program = Path(folder, "program.py")
        program.write_bytes(source.encode(errors="replace"))
        program.chmod(0o644)
        input_file.write(stdin.encode(errors="replace"))
        input_file.seek(0)
        environment = {"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        if "LD_LIBRARY_PATH" in os.environ:
            environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", JAIL, json.dumps(vars(limits))],
            stdin=input_file,
            stdout=output,
            stderr=errors,
            cwd=folder,
            env=environment,
            start_new_session=True,
        )
        try:
            status = process.wait(limits.timeout_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            kill_group(process)
        printed = os.pread(output.fileno(), limits.max_output_bytes, 0)
        start = max(0, os.fstat(errors.fileno()).st_size - STDERR_TAIL_BYTES)
        stderr = os.pread(errors.fileno(), STDERR_TAIL_BYTES, start).decode(errors="replace").replace(f"{folder}/", "")
    return Outcome(printed.decode(errors="replace"), _fault(status, len(printed), stderr.strip(), limits))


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
        fix = "Raise the limits under reward.code_execution."
        return Finding("sandbox", "fail", f"Even an empty program fails: {outcome.fault.splitlines()[-1]} {fix}")
    is_isolated, is_root = (word == "True" for word in outcome.output.split())
    gaps = []
    if not is_isolated:
        gaps.append("can reach the network and signal your processes, as this machine allows no user namespaces")
    if is_root:
        gaps.append("can change root's files, as root alone can read this Python")
    if gaps:
        return Finding("sandbox", "warn", f"The model's code {', and '.join(gaps)}. Run in a disposable container.")
    return Finding("sandbox", "pass", "The model's code runs without network, within its limits.")
