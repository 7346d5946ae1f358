"""Run a program that a model wrote. The limits contain accidents; docs/rewards.md says what they do not stop."""

import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from config.findings import Finding
from config.schema import CodeConfig
from reward.spawn import kill

JAIL = Path(__file__).with_name("jail.py")
ERROR_BYTES = 1500
PROBE = """
import os, socket
print(socket.if_nameindex() == [(1, "lo")] and os.getpid() < 3, os.access("/", os.W_OK, effective_ids=True))
"""


@dataclass(frozen=True)
class Outcome:
    output: str
    fault: str | None
    """Why it did not end well, in words for the model."""


def run_program(source: str, stdin: str, limits: CodeConfig) -> Outcome:
    with (
        tempfile.TemporaryDirectory(prefix="tandem-code-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        (program := Path(folder, "program.py")).write_bytes(source.encode(errors="replace"))
        program.chmod(0o644)
        given.write(stdin.encode(errors="replace"))
        given.seek(0)
        bounds = {
            "memory": limits.memory_mb * 2**20,
            "output": limits.max_output_bytes,
            "processes": limits.max_processes,
            "seconds": math.ceil(limits.timeout_s) + 1,
        }
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", JAIL, json.dumps(bounds)],
            stdin=given,
            stdout=output,
            stderr=errors,
            cwd=folder,
            env={"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
            | {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
            start_new_session=True,
        )
        try:
            status = process.wait(limits.timeout_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            kill(process)
        printed = os.pread(output.fileno(), limits.max_output_bytes, 0)
        start = max(0, os.fstat(errors.fileno()).st_size - ERROR_BYTES)
        complaint = os.pread(errors.fileno(), ERROR_BYTES, start).decode(errors="replace").replace(f"{folder}/", "")
    return Outcome(printed.decode(errors="replace"), _fault(status, len(printed), complaint.strip(), limits))


def _fault(status: int | None, printed: int, complaint: str, limits: CodeConfig) -> str | None:
    if status is None:
        return f"It ran for more than {limits.timeout_s:g} s."
    if printed >= limits.max_output_bytes:
        return f"It reached the limit of {limits.max_output_bytes:,} bytes of output."
    if not status:
        return None
    if complaint.endswith("MemoryError"):
        return f"It needed more than {limits.memory_mb} MiB of memory."
    return complaint or f"It ended with status {status if status > 0 else 128 - status}."


def protection_finding(limits: CodeConfig) -> Finding:
    """How much of the isolation this machine allows."""
    outcome = run_program(PROBE, "", limits)
    if outcome.fault:
        fix = "Raise the limits under reward.code_execution."
        return Finding("sandbox", "fail", f"Even an empty program fails: {outcome.fault.splitlines()[-1]} {fix}")
    is_isolated, is_root = (word == "True" for word in outcome.output.split())
    gaps = ["can reach the network and signal your processes, as this machine allows no user namespaces"] * (
        not is_isolated
    )
    gaps += ["can change root's files, as root alone can read this Python"] * is_root
    if gaps:
        return Finding("sandbox", "warn", f"The model's code {', and '.join(gaps)}. Run in a disposable container.")
    return Finding("sandbox", "pass", "The model's code runs without network, within its limits.")
