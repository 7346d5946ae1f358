"""Decide which rows go to which rank, and in which micro-batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rollout.batch import Array, Batch
from trainer.memory.budgets import TOKEN_BUDGET, MicroBatchLimit, MicroBatchLimits, MicroBatchSizes
from workers.batching.planning import (
    TokenBudget,
    cut_mini_batches,
    largest_group,
    plan_micro_batches,
)
from workers.losses.aggregation import MiniBatchTotals
from workers.models.info import ModelInfo
from workers.optim.learner import MiniBatch


@dataclass(frozen=True)
class Update:
    """An algorithm's request to update a model.

    The batch holds only the columns that the objective reads.
    """

    batch: Batch
    learning_rate: float
    prompts_per_mini_batch: int
    computed: Array
    """These rows go forward and backward. The others have no gradient, and count only in the loss's
    denominators."""
    counted: Array
    """The tokens of these rows count in the loss's denominators."""
    finds_old_log_probs: Literal["none", "first mini-batch", "all"] = "none"


class Dispatcher:
    """A planner that balances rows over the ranks, and packs them into micro-batches within the
    budgets."""

    def __init__(
        self, budgets: MicroBatchLimits, models: Mapping[str, ModelInfo], ranks: int
    ) -> None:
        self.last_sizes: MicroBatchSizes | None = None
        self._budgets = budgets
        self._models = models
        self._ranks = ranks

    def for_forward(self, role: str, batch: Batch) -> list[list[Batch]]:
        """Return each rank's micro-batches for a forward pass."""
        budget = self._budget(self._budgets.forward[role], batch, role)
        work = self._micro_batches(role, batch, budget, np.arange(len(batch)))
        self._note_sizes(role, [rows for rank_work in work for rows in rank_work])
        return work

    def for_update(self, role: str, update: Update) -> list[list[MiniBatch]]:
        """Return each rank's part of each mini-batch."""
        batch = update.batch
        teacher = ["teacher"] if role == "actor" and "teacher" in self._models else []
        budget = self._budget(self._budgets.update[role], batch, role, *teacher)
        tokens = batch.row_sums(batch.mask)
        work: list[list[MiniBatch]] = [[] for _ in range(self._ranks)]
        for rows in cut_mini_batches(batch, update.prompts_per_mini_batch):
            totals = MiniBatchTotals(
                int(tokens[rows[update.counted[rows]]].sum()), int(np.count_nonzero(tokens[rows]))
            )
            by_rank = self._micro_batches(role, batch, budget, rows[update.computed[rows]])
            for rank_work, micro_batches in zip(work, by_rank, strict=True):
                rank_work.append(MiniBatch(micro_batches, totals))
        self._note_sizes(role, micro_batches_of(work))
        return work

    def sequence_ranks(self, role: str) -> int:
        """Return how many consecutive ranks get the same micro-batches, and so give the same
        answers."""
        return self._model(role).sequence_ranks

    def _model(self, role: str) -> ModelInfo:
        # Under LoRA, the actor is its own reference.
        return self._models.get(role) or self._models["actor"]

    def _micro_batches(
        self, role: str, batch: Batch, budget: TokenBudget, rows: Array
    ) -> list[list[Batch]]:
        sequence_ranks = self.sequence_ranks(role)
        plan = plan_micro_batches(
            batch.only("teacher_prompts").take(rows), self._ranks // sequence_ranks, budget
        )
        by_subgroup = [[batch.take(rows[part]) for part in parts] for parts in plan]
        return [micro_batches for micro_batches in by_subgroup for _ in range(sequence_ranks)]

    def _note_sizes(self, role: str, micro_batches: list[Batch]) -> None:
        filled, ranks = [rows for rows in micro_batches if len(rows)], self.sequence_ranks(role)
        largest = max(map(planned_tokens, filled), default=0)
        longest_row = max((int(_row_tokens(rows).max()) for rows in filled), default=0)
        self.last_sizes = MicroBatchSizes(largest // ranks, longest_row // ranks)

    def _budget(
        self, limit: MicroBatchLimit, batch: Batch, role: str, *companions: str
    ) -> TokenBudget:
        """Return the budget of a role's micro-batches, on which the `companions` run too."""
        model, (tokens, rows) = self._model(role), limit
        if any(self._model(name).unpackable_because for name in (role, *companions)):
            rows = 1
        if tokens is None:
            # A CPU gains nothing from large micro-batches, except that a group that stays together
            # shares its prompt.
            group_tokens = math.ceil(largest_group(batch) / model.sequence_ranks)
            tokens = min(max(group_tokens, TOKEN_BUDGET["cpu"]), self._budgets.largest_cpu_budget)
        return TokenBudget(tokens * model.sequence_ranks, rows, model.token_flops / model.key_flops)


def micro_batches_of(work: list[list[MiniBatch]]) -> list[Batch]:
    """Return the micro-batches of all ranks and mini-batches."""
    return [
        rows for rank_work in work for mini_batch in rank_work for rows in mini_batch.micro_batches
    ]


def balance_metrics(batch: Batch, work: list[list[MiniBatch]]) -> dict[str, float]:
    """Compare the tokens per rank with what they would be if the rows were split in their order."""
    plain = [int(tokens.sum()) for tokens in np.array_split(_row_tokens(batch), len(work))]
    balanced = [
        sum(int(_row_tokens(rows).sum()) for rows in micro_batches_of([rank_work]))
        for rank_work in work
    ]
    metrics = {"min": min(plain), "max": max(plain), "minmax_diff": max(plain) - min(plain)}
    metrics |= {"balanced_min": min(balanced), "balanced_max": max(balanced)}
    return {
        f"global_seqlen/{name}": value
        for name, value in (metrics | {"mean": sum(plain) / len(work)}).items()
    }


def token_metrics(batch: Batch, work: list[list[MiniBatch]], computed: int) -> dict[str, float]:
    """Account for the tokens that the batch would have with a row for each branch, padded to the
    longest."""
    real = batch.unshared_lengths.sum()
    padded = len(batch) * (batch.prompt_lengths.max() + batch.lengths.max())
    if batch.has_branches:
        lengths = [
            len(branch.inherited) + branch.end - branch.start + prompt * branch.sees_prompt
            for branches, prompt in zip(batch.branches(), batch.prompt_lengths, strict=True)
            for branch in branches
        ]
        padded = len(lengths) * max(lengths)
    needed = sum(rows.unshared_lengths.sum() for rows in micro_batches_of(work))
    counts = {
        "padding": padded - real,
        "skipped": real - needed,
        "shared": needed - computed,
        "computed": computed,
    }
    return {f"update_tokens/{name}": int(count) for name, count in counts.items()}


def _row_tokens(rows: Batch) -> Array:
    return rows.lengths + rows.prompt_lengths


def planned_tokens(rows: Batch) -> int:
    """Return the most tokens that these rows have when packed, which is when they share only their
    prompts."""
    return int(rows.lengths.sum()) + sum(len(prompt.token_ids) for prompt in rows.prompts.values())
