"""The driver's seconds for a large second step, with stand-ins for workers that take no time."""

import argparse

from benchmarks.stand_ins import Speeds, simulate
from config.schema import ROLLOUT

SAMPLES = 8
INSTANT = Speeds(1e-9, 0, 0, 0, 0)


def driver_seconds(sequences: int, tokens: int, workers: int) -> float:
    line = [f"data.train_batch_size={sequences // SAMPLES}", f"data.max_response_length={tokens}"]
    line += [f"{ROLLOUT}.n={SAMPLES}", "trainer.total_training_steps=2"]
    return simulate(line, workers, INSTANT, lambda episode_id: tokens).metrics["timing_s/step"][2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=8192)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 4096, 8192])
    parser.add_argument("--workers", type=int, default=64)
    options = parser.parse_args()
    for tokens in options.tokens:
        seconds = driver_seconds(options.sequences, tokens, options.workers)
        print(f"{options.sequences} x {tokens} tokens: {seconds:.1f} s")


if __name__ == "__main__":
    main()
