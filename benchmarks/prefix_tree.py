"""Time an update on 8-turn episodes that branch at each turn: as prefix trees, and a row a call."""

import numpy as np

from benchmarks.techniques import BUILTIN, compare_updates, workers_with
from rollout.batch import Batch
from single_controller.ray import connect

TURNS, SIBLINGS = 8, 2
# Each turn's thinking is dropped from the next context, so every turn begins a branch.
SYSTEM, THINKING, ANSWER, OBSERVATION = 512, 48, 16, 64


def batches() -> list[Batch]:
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
    return [
        batch.with_columns(advantages=np.ones(len(batch.mask), np.float32))
        for batch in (Batch.of_rows(calls), Batch.of_rows(episodes).with_columns(**columns))
    ]


def main() -> None:
    overrides = [BUILTIN, "data.max_prompt_length=1280", "data.max_response_length=1280"]
    unshared: dict[str, object] = {"workers.batching.prefix_tree.FEWEST_SHARED_TOKENS": 10**9}
    with (
        connect(),
        workers_with(overrides, unshared) as by_call,
        workers_with(overrides, {}) as by_tree,
    ):
        calls, episodes = batches()
        sides = {"A row a call": (by_call, calls), "Prefix trees": (by_tree, episodes)}
        for name, (workers, batch) in sides.items():
            metrics = workers.update_actor(batch, lr=0)
            print(
                f"{name}: {metrics['update_tokens/computed']:,} tokens, gradient norm "
                f"{metrics['actor/grad_norm']:.4g}."
            )
        compare_updates(sides)


if __name__ == "__main__":
    main()
