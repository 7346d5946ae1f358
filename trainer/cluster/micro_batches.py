"""Decide which rows go to which rank, and in which micro-batches."""

import math
from collections.abc import Mapping

from rollout.batch import Array, Batch
from trainer.memory.budgets import TOKEN_BUDGET, MicroBatchLimits, PlannedPass
from workers.batching.planning import TokenBudget, largest_group, plan_micro_batches
from workers.models.info import ModelInfo
from workers.roles import Roles


class MicroBatchPlanner:
    """A planner that balances rows over the ranks, and packs them within each model's limits."""

    def __init__(
        self, limits: MicroBatchLimits, roles: Roles, infos: Mapping[str, ModelInfo], ranks: int
    ) -> None:
        self.last: PlannedPass | None = None
        """The latest pass, which is the one to make smaller if memory runs out."""
        self._limits = limits
        self._roles = roles
        self._infos = infos
        self._ranks = ranks

    def plan(self, name: str, batch: Batch, is_update: bool) -> list[list[Batch]]:
        """Return each rank's micro-batches. The ranks that share a sequence get the same ones."""
        sequence_ranks = self._infos[name].sequence_ranks
        budget = self._budget(name, batch, is_update)
        plan = plan_micro_batches(batch, self._ranks // sequence_ranks, budget)
        work = [[batch.take(rows) for rows in own] for own in plan]
        filled = [rows for own in work for rows in own if len(rows)]
        largest = max(map(planned_tokens, filled), default=0) // sequence_ranks
        longest_row = int(row_tokens(batch).max(initial=0)) // sequence_ranks
        self.last = PlannedPass(name, is_update, largest, longest_row)
        return [own for own in work for _ in range(sequence_ranks)]

    def _budget(self, name: str, batch: Batch, is_update: bool) -> TokenBudget:
        info = self._infos[name]
        tokens, rows = (self._limits.update if is_update else self._limits.forward)[name]
        compares_pairs = self._roles[name].compares_pairs
        if rows and compares_pairs:  # The user's limit counts pairs.
            rows *= 2
        within = [other for other, role in self._roles.items() if role.runs_within == name]
        running = [name, *within] if is_update else [name]
        if any(self._infos[other].unpackable_because for other in running):
            rows = 1
        if tokens is None:
            # A CPU gains only this from large micro-batches: a whole group shares its prompt.
            group_tokens = math.ceil(largest_group(batch) / info.sequence_ranks)
            tokens = min(max(group_tokens, TOKEN_BUDGET["cpu"]), self._limits.largest_cpu_budget)
        attention_span = info.token_flops / info.key_flops
        return TokenBudget(tokens * info.sequence_ranks, rows, attention_span, compares_pairs)


def row_tokens(rows: Batch) -> Array:
    return rows.lengths + rows.prompt_lengths


def planned_tokens(rows: Batch) -> int:
    """Return the most tokens that these rows have when packed: if they share only their prompts."""
    return int(rows.lengths.sum()) + sum(len(prompt.token_ids) for prompt in rows.prompts.values())
