"""How evenly the planner spreads long-tailed rows. Computed from the cost model: nothing runs."""

import numpy as np

from rollout.batch import Batch, Prompt, row_id
from workers.batching.planning import GATHERED_KEY, TokenBudget, plan_micro_batches

ROWS, SAMPLES, LONGEST = 4096, 8, 16384
ATTENTION_SPAN = 32500  # That of a 7B model.


def long_tailed_batch(seed: int) -> Batch:
    """Log-normal lengths with a median of 1,000 tokens.

    A prompt's responses are alike, as in real runs.
    """
    random, groups = np.random.default_rng(seed), ROWS // SAMPLES
    spread = np.repeat(random.normal(0, 0.9, groups), SAMPLES) + random.normal(0, 0.6, ROWS)
    lengths = np.clip(1000 * np.exp(spread), 1, LONGEST).astype(np.int64)
    return Batch(
        prompts={
            group_id: Prompt(group_id, np.zeros(random.integers(50, 1000), np.int32))
            for group_id in range(groups)
        },
        ids=np.array([row_id(*divmod(row, SAMPLES)) for row in range(ROWS)]),
        lengths=lengths,
        finish=np.zeros(ROWS, np.int8),
        token_ids=np.zeros(lengths.sum(), np.int32),
        mask=np.ones(lengths.sum(), bool),
    )


def imbalance(batch: Batch, ranks: int, budget: int) -> float:
    """The sum over micro-steps of the slowest rank's cost, over the mean rank's."""
    prompts, responses, groups = batch.prompt_lengths, batch.lengths, batch.groups
    of_row = (
        responses + GATHERED_KEY * prompts + responses * (prompts + responses / 2) / ATTENTION_SPAN
    )
    of_prompt = prompts + prompts**2 / 2 / ATTENTION_SPAN

    def cost(rows: list[int]) -> float:
        return of_row[rows].sum() + sum({groups[row]: of_prompt[row] for row in rows}.values())

    plan = plan_micro_batches(batch, ranks, TokenBudget(budget, attention_span=ATTENTION_SPAN))
    costs = np.array([[cost(rows) for rows in own] for own in plan])
    return costs.max(0).sum() / costs.sum(1).mean()


def main() -> None:
    batches = [long_tailed_batch(seed) for seed in range(3)]
    for budget in (16384, 32768):
        worst = {
            ranks: max(imbalance(batch, ranks, budget) for batch in batches)
            for ranks in (8, 16, 32, 64)
        }
        print(
            f"{budget} tokens a pass:",
            ", ".join(f"{ratio:.3f} on {ranks} ranks" for ranks, ratio in worst.items()),
        )


if __name__ == "__main__":
    main()
