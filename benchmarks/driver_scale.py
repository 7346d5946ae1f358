"""The driver's seconds and memory for a large second step, with workers that take no time."""

import argparse
import resource

from benchmarks.stand_ins import Speeds, simulate
from config.schema import ACTOR, ROLLOUT

SAMPLES = 8
INSTANT = Speeds(1e-9, 0, 0, 0, 0)


def driver_seconds(sequences: int, tokens: int, workers: int, replay: str) -> float:
    line = [f"data.train_batch_size={sequences // SAMPLES}", f"data.max_response_length={tokens}"]
    line += [
        f"{ROLLOUT}.n={SAMPLES}",
        "trainer.total_training_steps=2",
        f"{ACTOR}.router_replay.mode={replay}",
    ]
    return simulate(line, workers, INSTANT, lambda episode_id: tokens).metrics["timing_s/step"][2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=8192)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 4096, 8192])
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--replay", choices=["disabled", "R3"], default="disabled")
    options = parser.parse_args()
    for tokens in options.tokens:
        seconds = driver_seconds(options.sequences, tokens, options.workers, options.replay)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{options.sequences} x {tokens} tokens: {seconds:.1f} s, and at most {peak:.1f} GiB "
            "so far"
        )


if __name__ == "__main__":
    main()
