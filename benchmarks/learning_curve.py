"""The demo's held-out greedy accuracy against seconds of training, on Tandem and on TRL."""

import argparse
import itertools
import random

from benchmarks.sides import run_tandem, run_trl
from benchmarks.workloads import ACCURACY
from trainer.data.generated import arithmetic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--every", type=int, default=5, help="steps between validations, whose time is left out")
    parser.add_argument("--token-budget", type=int, default=1024)
    parser.add_argument("--trl-micro-batch", type=int, default=16)
    options = parser.parse_args()
    for seed in options.seeds:
        splits = arithmetic()
        random.Random(seed).shuffle(splits["train"])
        for name, side, size in (
            ("Tandem", run_tandem, options.token_budget),
            ("TRL", run_trl, options.trl_micro_batch),
        ):
            steps = side("demo", splits, size, options.steps, seed, options.every).steps
            clock = itertools.accumulate(step.get("timing_s/step", 0) for step in steps)
            points = [
                f"{step[ACCURACY]:.1%} at {seconds:.0f} s"
                for step, seconds in zip(steps, clock, strict=True)
                if ACCURACY in step
            ]
            print(f"{name}, seed {seed}: {', '.join(points)}", flush=True)


if __name__ == "__main__":
    main()
