"""Split a batch into micro-batches and assign them to ranks.

The plan changes only the speed, never the gradient.
"""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from rollout.batch import Array, Batch, shared_length

# Each branch gathers a copy of its context's keys and values. One token's copy counts as this much
# of a token.
GATHERED_KEY = 1 / 16
# A token of a teacher's prompt counts as this much, since it has no backward pass and keeps no
# activations.
TEACHER_TOKEN_SIZE = 1 / 4
Plan = list[list[list[int]]]
"""`plan[rank][micro_step]` lists the row indices of a micro-batch. An empty one only keeps its rank
in step."""


@dataclass(frozen=True)
class TokenBudget:
    """The most tokens and rows that a micro-batch may hold, and what attention adds to its cost."""

    tokens: int
    rows: int | None = None
    attention_span: float = math.inf
    """Attending to this many keys costs a token as much as the rest of the model does."""
    keeps_groups: bool = False
    """Whether a group is split only where it does not fit, and never to balance the ranks."""


@dataclass
class RowSet:
    """Rows that are computed together: a response, a prompt with responses, or a micro-batch."""

    rows: list[int] = field(default_factory=list)
    size: float = 0
    """The memory that it takes, in tokens."""
    cost: float = 0
    """The computation that it takes, in tokens: its size plus the work of attention."""
    has_images: bool = False
    """Whether a prompt has images. Repeating it would rerun the vision tower, so only the budget
    splits its group."""

    def add(self, other: "RowSet") -> None:
        self.rows += other.rows
        self.size += other.size
        self.cost += other.cost

    def can_take(self, other: "RowSet", budget: TokenBudget) -> bool:
        """Return whether both fit the budget together.

        An empty set takes anything, so an oversized row runs alone.
        """
        fits_tokens = self.size + other.size <= budget.tokens
        fits_rows = not budget.rows or len(self.rows) + len(other.rows) <= budget.rows
        return not self.rows or (fits_tokens and fits_rows)


def plan_micro_batches(batch: Batch, ranks: int, budget: TokenBudget) -> Plan:
    """Split the rows into micro-batches within the budget, equally many for each rank.

    FSDP makes the ranks wait for each other in every micro-step, so this minimises the sum of the
    slowest rank's costs.
    """
    if not len(batch):
        return [[] for _ in range(ranks)]
    groups = _groups(batch, budget)
    cost_per_rank = sum(row.cost for _, rows in groups for row in rows) / ranks * (1 + 1e-9)
    # Smaller bundles spread more evenly, but repeat their prompt more often.
    limits = [cost_per_rank / parts for parts in (1, 2, 4)] if ranks > 1 else []
    candidates = [
        _assign_to_ranks(_bundle(groups, budget, limit), ranks, budget)
        for limit in (math.inf, *limits)
    ]
    best = min(candidates, key=lambda plan: sum(slowest.cost for slowest in plan[::ranks]))
    return [[sorted(step.rows) for step in best[rank::ranks]] for rank in range(ranks)]


def largest_group(batch: Batch) -> float:
    """Return the smallest token budget at which no prompt has to be repeated."""
    _, first_rows, group = np.unique(batch.groups, return_index=True, return_inverse=True)
    prompt_lengths, response_lengths = _shared_and_own_lengths(batch)
    responses = np.bincount(group, _response_sizes(batch, response_lengths))
    return float((responses + prompt_lengths[first_rows]).max(initial=0))


def _shared_and_own_lengths(batch: Batch) -> tuple[Array, Array]:
    """Return how many tokens each row shares with its group, and how many are its own.

    Agents that write their own first request share its beginning, such as their system prompt, in
    place of the prompt.
    """
    shared, own = batch.prompt_lengths, batch.lengths.copy()
    if batch.has_branches:
        branches, token_ids = batch.branches(), batch.split(batch.token_ids)
        for rows in (np.flatnonzero(batch.groups == group_id) for group_id in batch.prompts):
            sees_prompt = any(branch.sees_prompt for row in rows for branch in branches[row])
            if len(rows) and not sees_prompt:
                requests = [token_ids[row][: branches[row][0].end - 1] for row in rows]
                shared[rows] = shared_length(requests)
                own[rows] -= shared[rows]
    return shared, own


def _response_sizes(batch: Batch, own_lengths: Array) -> Array:
    sizes = own_lengths + GATHERED_KEY * (batch.unshared_lengths - own_lengths)
    if batch.teacher_prompts is not None:
        sizes += TEACHER_TOKEN_SIZE * np.array([len(prompt) for prompt in batch.teacher_prompts])
    return sizes


def _groups(batch: Batch, budget: TokenBudget) -> list[tuple[RowSet, list[RowSet]]]:
    """Return each prompt with its responses, from the longest response to the shortest."""
    prompt_lengths, response_lengths = _shared_and_own_lengths(batch)
    sizes = _response_sizes(batch, response_lengths)
    attended_keys = response_lengths * (prompt_lengths + response_lengths / 2)
    costs = sizes + attended_keys / budget.attention_span
    groups: dict[int, tuple[RowSet, list[RowSet]]] = {}
    for row in np.argsort(-response_lengths, kind="stable").tolist():
        group_id, length = int(batch.groups[row]), int(prompt_lengths[row])
        prompt_cost = length + length**2 / 2 / budget.attention_span
        prompt = RowSet([], length, prompt_cost, bool(batch.prompts[group_id].image_inputs))
        _, responses = groups.setdefault(group_id, (prompt, []))
        responses.append(RowSet([row], float(sizes[row]), float(costs[row])))
    return list(groups.values())


def _bundle(
    groups: list[tuple[RowSet, list[RowSet]]], budget: TokenBudget, response_cost_limit: float
) -> list[RowSet]:
    """Split each group into bundles that share one copy of the prompt, the costliest first."""
    bundles = []
    for prompt, responses in groups:
        group_bundles: list[RowSet] = []
        cost_limit = math.inf if prompt.has_images or budget.keeps_groups else response_cost_limit
        for response in responses:
            max_cost = prompt.cost + cost_limit - response.cost
            for bundle in group_bundles:
                if bundle.cost <= max_cost and bundle.can_take(response, budget):
                    break
            else:
                bundle = RowSet([], prompt.size, prompt.cost)
                group_bundles.append(bundle)
            bundle.add(response)
        bundles += group_bundles
    return sorted(bundles, key=lambda bundle: -bundle.cost)


def _assign_to_ranks(bundles: list[RowSet], ranks: int, budget: TokenBudget) -> list[RowSet]:
    """Return micro-batches with the costliest first.

    Each consecutive `ranks` of them form one micro-step.
    """
    by_tokens = sum(min(bundle.size, budget.tokens) for bundle in bundles) / budget.tokens
    by_rows = sum(len(bundle.rows) for bundle in bundles) / budget.rows if budget.rows else 0
    micro_steps = math.ceil(max(by_tokens, by_rows) / ranks)
    while (micro_batches := _fill_micro_batches(bundles, micro_steps * ranks, budget)) is None:
        micro_steps += 1 + micro_steps // 16
    micro_batches.sort(key=lambda micro_batch: -micro_batch.cost)
    used = sum(bool(micro_batch.rows) for micro_batch in micro_batches)
    return micro_batches[: math.ceil(used / ranks) * ranks]


def _fill_micro_batches(
    bundles: list[RowSet], count: int, budget: TokenBudget
) -> list[RowSet] | None:
    """Put each bundle into the cheapest of `count` micro-batches.

    Return None if a bundle does not fit there.
    """
    micro_batches = [RowSet() for _ in range(count)]
    cheapest = [(0.0, index) for index in range(count)]
    for bundle in bundles:
        index = cheapest[0][1]
        if not micro_batches[index].can_take(bundle, budget):
            return None
        micro_batches[index].add(bundle)
        heapq.heapreplace(cheapest, (micro_batches[index].cost, index))
    return micro_batches
