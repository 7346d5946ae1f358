"""What torch.compile gains an update of `dense` groups, and what compiling costs first."""

import os
import tempfile

from benchmarks.random_model import random_batch
from benchmarks.techniques import BUILTIN, compare_updates, workers_with
from benchmarks.workloads import SAMPLES_PER_PROMPT
from config.schema import ACTOR
from single_controller.ray import connect

PROMPT_TOKENS = 90
VOCABULARY = 49152
RESPONSE_LENGTHS = range(96, 129)


def main() -> None:
    batch = random_batch(VOCABULARY, 2, SAMPLES_PER_PROMPT, PROMPT_TOKENS, RESPONSE_LENGTHS)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with (
            connect(),
            workers_with([BUILTIN, f"{ACTOR}.use_torch_compile=false"], {}) as eager,
            workers_with([BUILTIN, f"{ACTOR}.use_torch_compile=true"], {}) as compiled,
        ):
            first = compare_updates({"Eager": (eager, batch), "compiled": (compiled, batch)})
            compiled.models.status()
    print(f"Compiling took {first[1] - first[0]:.0f} s with an empty cache.")


if __name__ == "__main__":
    main()
