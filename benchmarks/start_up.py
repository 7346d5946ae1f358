"""The time from the demo's command to its first scored token, for each launcher and engine."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks.machine_limit import DEVICE
from config.schema import ROLLOUT


def seconds_to_first_token(launcher: str, engine: str, folder: str) -> float:
    """A training run, whose validation before the first step is one token of one row."""
    line = [
        *(
            "--config-name=demo",
            f"trainer.device={DEVICE}",
            f"trainer.launcher={launcher}",
            f"{ROLLOUT}.name={engine}",
        ),
        *("data={val_max_samples:1,max_response_length:1,train_batch_size:1}", f"{ROLLOUT}.n=2"),
        "trainer={total_training_steps:1,save_freq:0,resume_mode:disable}",
    ]
    start = time.perf_counter()
    command = [sys.executable, "-u", "-m", "trainer.main_ppo", *line]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        printed = [(time.perf_counter() - start, text) for text in run.stdout or ()]
    if run.returncode:
        sys.exit("".join(text for _, text in printed))
    return next(seconds for seconds, text in printed if text.startswith("step:0 "))


def main() -> None:
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        prepare = [
            sys.executable,
            "-m",
            "trainer.prepare",
            "arithmetic",
            "--out",
            "data/arithmetic",
        ]
        subprocess.run(prepare, cwd=folder, check=True, capture_output=True)
        for _, launcher, engine in itertools.product(range(3), ("local", "ray"), ("hf", "vllm")):
            times[launcher, engine].append(seconds_to_first_token(launcher, engine, folder))
    for (launcher, engine), own in times.items():
        print(
            f"{launcher}, {engine}: {statistics.median(own):.1f} s, from {min(own):.1f} to "
            f"{max(own):.1f}"
        )


if __name__ == "__main__":
    main()
