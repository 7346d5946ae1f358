"""The seconds and generated tokens until SmolLM2 reaches an accuracy.

In its data, most groups have no signal.

A quarter of the rows are the demo's sums and differences below 50. The others are sums below 1,000
and products of two and of three digits, which the model rarely or never gets right. Accuracy is
greedy, on held-out rows of the first kind.
"""

import itertools
import math
import random
import statistics
from typing import NamedTuple

from benchmarks.machine_limit import PRECISION
from benchmarks.sides import Run, Splits, run_tandem, run_trl
from benchmarks.workloads import ACCURACY, PROMPTS_PER_STEP, SAMPLES_PER_PROMPT
from trainer.data.examples import verl_row
from trainer.data.generated import arithmetic

TARGET = 0.5
ROWS_PER_KIND, HELD_OUT = 40, 100
TRL_MICRO_BATCH, LOCAL = 16, "trainer.launcher=local"
# The steps of a run, the steps between validations, and the overrides. A step that holds only
# signal teaches more.
SIDES = {
    "plain": (8, 2, []),
    "trl": (8, 2, []),
    "dynamic": (3, 1, ["algorithm.filter_groups.enable=true"]),
    "budget": (3, 1, ["algorithm.rollout_budget.enable=true"]),
}
# In bf16, TRL sees its first small updates late, and needs more steps. All sides get as many.
STEPS_FACTOR = 2 if PRECISION == "bf16" else 1


class Result(NamedTuple):
    """What a run took to reach the target, which is infinite if it has not, and how it ended."""

    seconds: float
    tokens: float
    final_accuracy: float
    tokens_per_step: float


def task(seed: int) -> Splits:
    """Return the same rows for every seed, in its own order."""
    easy, numbers = arithmetic(), random.Random(0)
    rows = easy["train"][:ROWS_PER_KIND]
    for sign, low, high in (("+", 100, 1000), ("*", 10, 100), ("*", 100, 1000)):
        for _ in range(ROWS_PER_KIND):
            a, b = numbers.randrange(low, high), numbers.randrange(low, high)
            question, answer = f"What is {a} {sign} {b}?", a + b if sign == "+" else a * b
            rows.append(
                verl_row("arithmetic", question, str(answer), index=len(rows), question=question)
            )
    random.Random(seed).shuffle(rows)
    return {"train": rows, "test": easy["test"][:HELD_OUT]}


def result_of(run: Run) -> Result:
    """Interpolate between the two validations that lie around the target.

    Their own time does not count.
    """
    rows = PROMPTS_PER_STEP * SAMPLES_PER_PROMPT
    tokens = [
        step.get("perf/engine/tokens", rows * step.get("response_length/mean", 0))
        for step in run.steps
    ]
    seconds = [step.get("timing_s/step", 0) for step in run.steps]
    totals = zip(
        run.steps, itertools.accumulate(seconds), itertools.accumulate(tokens), strict=True
    )
    points = [(step[ACCURACY], *spent) for step, *spent in totals if ACCURACY in step]
    needed = [math.inf, math.inf]
    for before, after in itertools.pairwise(points):
        if after[0] >= TARGET:
            share = (TARGET - before[0]) / (after[0] - before[0])
            needed = [
                old + share * (new - old) for old, new in zip(before[1:], after[1:], strict=True)
            ]
            break
    return Result(
        needed[0],
        needed[1],
        points[-1][0],
        statistics.mean(tokens[1:]),
    )


def main() -> None:
    results: dict[str, list[Result]] = {side: [] for side in SIDES}
    for seed, side in itertools.product((1, 2, 3), SIDES):
        steps, every, overrides = SIDES[side]
        steps *= STEPS_FACTOR
        if side == "trl":
            run = run_trl("demo", task(seed), TRL_MICRO_BATCH, steps, seed, every)
        else:
            run = run_tandem("demo", task(seed), None, steps, seed, every, [*overrides, LOCAL])
        results[side].append(result_of(run))
        curve = " ".join(f"{step[ACCURACY]:.0%}" for step in run.steps if ACCURACY in step)
        print(f"{side}, seed {seed}: {curve}; {results[side][-1]}", flush=True)
    for side, own in results.items():
        spreads = (
            f"{name} {statistics.median(values):,.2f} ({min(values):,.2f} to {max(values):,.2f})"
            for name, values in zip(Result._fields, zip(*own, strict=True), strict=True)
        )
        print(f"{side}: {', '.join(spreads)}")


if __name__ == "__main__":
    main()
