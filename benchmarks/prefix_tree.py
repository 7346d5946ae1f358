"""Time an update on 8-turn episodes that branch at each turn: as prefix trees, and a row a call."""

import argparse
import functools
import statistics

import numpy as np

from benchmarks.techniques import BUILTIN, seconds_of, workers_with
from rollout.batch import Batch
from single_controller.ray import connect

TURNS, SIBLINGS = 8, 2
# Each turn's thinking is dropped from the next context, so every turn begins a branch.
SYSTEM, THINKING, ANSWER, OBSERVATION = 512, 48, 16, 64


def batches() -> tuple[Batch, Batch]:
    """Return the same calls with a row each, and with a row for each episode."""
    random = np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return random.integers(100, 40_000, count).tolist()

    prompt, calls, episodes, forks, mask = tokens(SYSTEM), [], [], [], []
    for _ in range(SIBLINGS):
        context, row, given, skipped = list(prompt), list[int](), list[int](), 0
        for _ in range(TURNS):
            reply = tokens(THINKING + ANSWER)
            context += given
            calls.append((list(context), reply))
            row += given + reply
            forks += [skipped, *[0] * (len(given) + len(reply) - 1)]
            mask += [False] * len(given) + [True] * len(reply)
            given, skipped = reply[THINKING:] + tokens(OBSERVATION), len(reply)
        episodes.append((prompt, row))
    columns = {
        "mask": np.array(mask),
        "forks": np.array(forks),
        "restarts": np.zeros(len(mask), bool),
    }
    pair = Batch.of_rows(calls), Batch.of_rows(episodes).with_columns(**columns)
    apart, joined = (
        batch.with_columns(advantages=np.ones(len(batch.mask), np.float32)) for batch in pair
    )
    return apart, joined


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    overrides = [BUILTIN, "data.max_prompt_length=1280", "data.max_response_length=1280"]
    unshared: dict[str, object] = {"workers.batching.prefix_tree.FEWEST_SHARED_TOKENS": 10**9}
    with (
        connect(),
        workers_with(overrides, unshared) as by_call,
        workers_with(overrides, {}) as by_tree,
    ):
        sides = zip((by_call, by_tree), batches(), strict=True)
        updates = [functools.partial(workers.update_actor, batch, lr=0) for workers, batch in sides]
        # This also warms up.
        for name, update in zip(("A row a call", "Prefix trees"), updates, strict=True):
            metrics = update()
            print(
                f"{name}: {metrics['update_tokens/computed']:,} tokens, gradient norm "
                f"{metrics['actor/grad_norm']:.4g}."
            )
        rounds = [list(map(seconds_of, updates)) for _ in range(options.rounds)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    print("By round:", ", ".join(f"{one:.1f} and {other:.1f} s" for one, other in rounds))
    print(f"The medians are {before:.1f} and {after:.1f} s: {before / after:.2f} times as fast.")


if __name__ == "__main__":
    main()
