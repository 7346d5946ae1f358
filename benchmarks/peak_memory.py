"""Run a command and print the memory of all its processes: `python benchmarks/peak_memory.py COMMAND...`.

Memory is the sum of proportional set sizes, so shared pages count once. It is sampled twice a second, and the peak
since the last report is printed whenever the command prints a `step:` line.
"""

import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil


def memory_gib(root: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total / 2**30


def main() -> int:
    command = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
    root, samples = psutil.Process(command.pid), [0.0]

    def sample() -> None:
        while command.poll() is None:
            samples.append(memory_gib(root))
            time.sleep(0.5)

    threading.Thread(target=sample, daemon=True).start()
    reported = 0
    for line in command.stdout or ():
        print(line, end="", flush=True)
        if line.startswith("step:"):
            print(f"memory: {line.split()[0]} peaked at {max(samples[reported:]):.2f} GiB", flush=True)
            reported = len(samples) - 1
    print(f"memory: the run peaked at {max(samples):.2f} GiB")
    return command.wait()


if __name__ == "__main__":
    sys.exit(main())
