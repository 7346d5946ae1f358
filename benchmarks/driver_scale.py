"""The driver's seconds and memory for a large second step, with workers that take no time."""

import argparse
import resource

from benchmarks.stand_ins import Speeds, simulate
from config.schema import ACTOR, ROLLOUT

SEQUENCES = 8192
SAMPLES = 8
WORKERS = 64
INSTANT = Speeds(1e-9, 0, 0, 0, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 4096, 8192])
    parser.add_argument("--replay", choices=["disabled", "R3"], default="disabled")
    options = parser.parse_args()
    for tokens in options.tokens:
        line = [
            f"data.train_batch_size={SEQUENCES // SAMPLES}",
            f"data.max_response_length={tokens}",
            f"{ROLLOUT}.n={SAMPLES}",
            "trainer.total_training_steps=2",
            f"{ACTOR}.router_replay.mode={options.replay}",
        ]
        history = simulate(line, WORKERS, INSTANT, lambda episode_id: tokens)  # noqa: B023
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{SEQUENCES} x {tokens} tokens: {history.metrics['timing_s/step'][2]:.1f} s, and at "
            f"most {peak:.1f} GiB so far"
        )


if __name__ == "__main__":
    main()
