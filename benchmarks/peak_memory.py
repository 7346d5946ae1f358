"""Run a command and print the memory of all its processes.

Usage: `python -m benchmarks.peak_memory COMMAND...`.

Memory is the sum of proportional set sizes, so shared pages count once. The peak since the last
report is printed whenever the command prints a `step:` line.
"""

import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil


def watch_memory(command: subprocess.Popen[str], every_s: float) -> list[float]:
    """Samples in GiB. The list grows for as long as the command runs."""
    root, samples = psutil.Process(command.pid), [0.0]

    def sample() -> None:
        while command.poll() is None:
            total = 0
            with suppress(psutil.Error):
                for process in (root, *root.children(recursive=True)):
                    with suppress(psutil.Error):
                        total += process.memory_full_info().pss
            samples.append(total / 2**30)
            time.sleep(every_s)

    threading.Thread(target=sample, daemon=True).start()
    return samples


def main() -> int:
    command = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
    samples, reported = watch_memory(command, every_s=0.5), 0
    for line in command.stdout or ():
        print(line, end="", flush=True)
        if line.startswith("step:"):
            print(
                f"memory: {line.split()[0]} peaked at {max(samples[reported:]):.2f} GiB", flush=True
            )
            reported = len(samples) - 1
    print(f"memory: the run peaked at {max(samples):.2f} GiB")
    return command.wait()


if __name__ == "__main__":
    sys.exit(main())
