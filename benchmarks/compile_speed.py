"""What torch.compile gains an update of `dense` groups, and what compiling costs first."""

import argparse
import functools
import os
import statistics
import tempfile

import numpy as np

from benchmarks.techniques import BUILTIN, seconds_of, workers_with
from benchmarks.workloads import SAMPLES_PER_PROMPT, WORKLOADS
from config.schema import ACTOR
from rollout.batch import Batch
from single_controller.ray import connect

PROMPT_TOKENS = {"dense": 90, "long-prompt": 670}
VOCABULARY = 49152


def random_batch(workload: str, prompts: int, vocabulary: int = VOCABULARY) -> Batch:
    """Return random tokens in a workload's lengths.

    An update's time does not depend on what they say.
    """
    random, longest = np.random.default_rng(0), WORKLOADS[workload].new_tokens

    def response() -> list[int]:
        length = random.integers(3 * longest // 4, longest + 1)
        return random.integers(vocabulary, size=length).tolist()

    rows = [
        (prompt, response())
        for prompt in random.integers(vocabulary, size=(prompts, PROMPT_TOKENS[workload])).tolist()
        for _ in range(SAMPLES_PER_PROMPT)
    ]
    batch = Batch.of_rows(rows)
    return batch.with_columns(
        advantages=batch.spread(random.normal(size=len(batch))).astype(np.float32)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2, help="a step of the workload has 8")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    batch = random_batch("dense", options.prompts)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with (
            connect(),
            workers_with([BUILTIN, f"{ACTOR}.use_torch_compile=false"], {}) as eager,
            workers_with([BUILTIN, f"{ACTOR}.use_torch_compile=true"], {}) as compiled,
        ):
            updates = [
                functools.partial(workers.update_actor, batch, lr=0)
                for workers in (eager, compiled)
            ]
            # The first round compiles, and in the second the heaps still grow.
            first, _, *rounds = [list(map(seconds_of, updates)) for _ in range(options.rounds + 2)]
            compiled.models.status()
    before, after = map(statistics.median, zip(*rounds, strict=True))
    print(
        "Eager and compiled, by round:",
        ", ".join(f"{one:.1f} and {other:.1f} s" for one, other in rounds),
    )
    print(f"The medians are {before:.1f} and {after:.1f} s: {before / after:.2f} times as fast.")
    print(f"Compiling took {first[1] - first[0]:.0f} s with an empty cache.")


if __name__ == "__main__":
    main()
