"""A worker that meets real faults at chosen places."""

import functools
import os
import signal
from pathlib import Path

from workers.colocated import ColocatedWorker

SLOW_SAVES = """
import time
from workers.checkpoint.shards import ShardWriter

commit = ShardWriter._commit
ShardWriter._commit = lambda *arguments: (time.sleep(8), commit(*arguments))
"""


def faulty_worker(folder, faults):
    """`faults` maps a method and a step to what the last rank then does, once. The step is read off the metrics."""

    def hooked(name):
        @functools.wraps(getattr(ColocatedWorker, name))
        def call(worker, *arguments):
            metrics = folder / "run" / "metrics.jsonl"
            step = len(metrics.read_text().splitlines()) if metrics.exists() else 0
            met = Path(folder, f"met_{name}_{step}")
            if (name, step) in faults and worker.rank == worker.world_size - 1 and not met.exists():
                met.touch()
                faults[name, step]()
            return getattr(ColocatedWorker, name)(worker, *arguments)

        return call

    return type("FaultyWorker", (ColocatedWorker,), {name: hooked(name) for name, _ in faults})


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)
