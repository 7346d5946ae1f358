"""A worker that meets real faults at chosen places."""

import functools
import itertools
import os
import signal
from contextlib import suppress
from pathlib import Path

from workers.colocated import ColocatedWorker

SLOW_SAVES = """
import time
from workers.checkpoint.shards import ShardWriter

commit = ShardWriter._commit
ShardWriter._commit = lambda *arguments: (time.sleep(8), commit(*arguments))
"""


def faulty_worker(folder, faults):
    """`faults` maps a call and a step to what the last rank then does, once.

    A call is a method, or a method and a model: "forward ref". The step is read off the metrics.
    """

    def hooked(method):
        @functools.wraps(getattr(ColocatedWorker, method))
        def call(worker, *arguments):
            metrics = folder / "run" / "metrics.jsonl"
            step = len(metrics.read_text().splitlines()) if metrics.exists() else 0
            for name in (method, *(f"{method} {one}" for one in arguments if isinstance(one, str))):
                met = Path(folder, f"met_{name}_{step}")
                is_last_rank = worker.rank == worker.world_size - 1
                if (name, step) in faults and is_last_rank and not met.exists():
                    met.touch()
                    faults[name, step]()
            return getattr(ColocatedWorker, method)(worker, *arguments)

        return call

    methods = {name.split()[0] for name, _ in faults}
    return type("FaultyWorker", (ColocatedWorker,), {method: hooked(method) for method in methods})


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def dying_replica(folder, transfer, fault=die, first_replacement_fails=False):
    """The first replica to get that many transfers of weights meets the fault during one."""
    met = Path(folder, "met")
    failed = Path(folder, "failed")

    class DyingReplica(ColocatedWorker):
        @functools.wraps(ColocatedWorker.start_engine)
        def start_engine(self, settings):
            if first_replacement_fails and met.exists() and not failed.exists():
                failed.touch()
                raise RuntimeError("This device is faulty.")
            super().start_engine(settings)
            Path(folder, f"engine_{os.getpid()}").touch()
            engine = self.generation.engine
            load = self.generation.engine.load
            transfers = itertools.count(1)

            def interrupted(weights):
                yield from itertools.islice(weights, 3)
                with suppress(FileExistsError):
                    met.touch(exist_ok=False)
                    fault()
                yield from weights

            engine.load = lambda weights, version: load(
                interrupted(weights) if next(transfers) == transfer else weights, version
            )

    return DyingReplica
