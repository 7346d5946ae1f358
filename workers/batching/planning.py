"""Cut rows into micro-batches and deal them to ranks. The plan changes speed only, never the gradient."""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from rollout.batch import Array, Batch

# A response gathers its prompt's keys and values, which weigh about this share of a whole token.
GATHERED_KEY = 1 / 16
# A token of a teacher's prompt goes forward only, and leaves no activations behind.
TEACHER_TOKEN = 1 / 4
Plan = list[list[list[int]]]
"""Per rank, per micro-step, the positions of the rows. An empty micro-batch is filler."""


@dataclass(frozen=True)
class Budget:
    tokens: int
    rows: int | None = None
    attention_span: float = math.inf
    """Attending to this many keys costs a token as much as the rest of the model does."""


@dataclass
class RowSet:
    """A prompt with some of its responses, or several of these."""

    rows: list[int] = field(default_factory=list)
    size: float = 0
    cost: float = 0
    has_images: bool = False
    """Of a prompt. Repeating it would cost a pass of the vision tower, so only the budget splits its responses."""

    def add(self, other: "RowSet") -> None:
        self.rows += other.rows
        self.size += other.size
        self.cost += other.cost

    def has_room_for(self, other: "RowSet", budget: Budget) -> bool:
        rows = len(self.rows) + len(other.rows)
        return not self.rows or (self.size + other.size <= budget.tokens and rows <= (budget.rows or rows))


def plan_micro_batches(batch: Batch, ranks: int, budget: Budget) -> Plan:
    """FSDP makes ranks wait for each other in every micro-step, so this lowers the sum of the slowest rank's cost."""
    if not len(batch):
        return [[] for _ in range(ranks)]
    groups = _groups(batch, budget)
    share = sum(row.cost for _, rows in groups for row in rows) / ranks * (1 + 1e-9)
    # Smaller bundles spread more evenly, but repeat their prompt more often.
    limits = [math.inf] if ranks == 1 else [math.inf, share, share / 2, share / 4]
    candidates = [_assign_to_ranks(_bundle(groups, budget, limit), ranks, budget) for limit in limits]
    best = min(candidates, key=lambda micro_batches: sum(slowest.cost for slowest in micro_batches[::ranks]))
    return [[sorted(micro_batch.rows) for micro_batch in best[rank::ranks]] for rank in range(ranks)]


def largest_group(batch: Batch) -> float:
    """The budget in tokens at which no prompt has to be repeated."""
    _, first_rows, group = np.unique(batch.groups, return_index=True, return_inverse=True)
    return float((np.bincount(group, _response_sizes(batch)) + batch.prompt_lengths[first_rows]).max(initial=0))


def _response_sizes(batch: Batch) -> Array:
    sizes = batch.lengths + GATHERED_KEY * batch.prompt_lengths
    if batch.teacher_prompts is not None:
        sizes += TEACHER_TOKEN * np.array([len(prompt) for prompt in batch.teacher_prompts])
    return sizes


def _groups(batch: Batch, budget: Budget) -> list[tuple[RowSet, list[RowSet]]]:
    """Each prompt, with its responses from the longest to the shortest."""
    prompts, responses = batch.prompt_lengths, batch.lengths
    sizes = _response_sizes(batch)
    costs = sizes + responses * (prompts + responses / 2) / budget.attention_span
    groups: dict[int, tuple[RowSet, list[RowSet]]] = {}
    group_ids = batch.groups.tolist()
    for row in np.argsort(-responses, kind="stable").tolist():
        length = int(prompts[row])
        prompt = RowSet(
            [], length, length + length**2 / 2 / budget.attention_span, bool(batch.prompts[group_ids[row]].image_inputs)
        )
        groups.setdefault(group_ids[row], (prompt, []))[1].append(RowSet([row], float(sizes[row]), float(costs[row])))
    return list(groups.values())


def _bundle(groups: list[tuple[RowSet, list[RowSet]]], budget: Budget, response_cost_limit: float) -> list[RowSet]:
    bundles = []
    for prompt, rows in groups:
        own: list[RowSet] = []
        for row in rows:
            dearest = math.inf if prompt.has_images else prompt.cost + response_cost_limit - row.cost
            home = next((bundle for bundle in own if bundle.cost <= dearest and bundle.has_room_for(row, budget)), None)
            if home is None:
                own.append(home := RowSet([], prompt.size, prompt.cost))
            home.add(row)
        bundles += own
    return sorted(bundles, key=lambda bundle: -bundle.cost)


def _assign_to_ranks(bundles: list[RowSet], ranks: int, budget: Budget) -> list[RowSet]:
    """A multiple of `ranks` micro-batches, from the dearest down: each run of `ranks` of them is a micro-step."""
    by_tokens = sum(min(bundle.size, budget.tokens) for bundle in bundles) / budget.tokens
    by_rows = sum(len(bundle.rows) for bundle in bundles) / budget.rows if budget.rows else 0
    steps = math.ceil(max(by_tokens, by_rows) / ranks)
    while (micro_batches := _fill(bundles, steps * ranks, budget)) is None:
        steps += 1 + steps // 16
    micro_batches.sort(key=lambda micro_batch: -micro_batch.cost)
    used = sum(bool(micro_batch.rows) for micro_batch in micro_batches)
    return micro_batches[: math.ceil(used / ranks) * ranks]


def _fill(bundles: list[RowSet], count: int, budget: Budget) -> list[RowSet] | None:
    micro_batches = [RowSet() for _ in range(count)]
    cheapest = [(0.0, index) for index in range(count)]
    for bundle in bundles:
        index = cheapest[0][1]
        if not micro_batches[index].has_room_for(bundle, budget):
            return None
        micro_batches[index].add(bundle)
        heapq.heapreplace(cheapest, (micro_batches[index].cost, index))
    return micro_batches


def cut_mini_batches(batch: Batch, prompts_each: int) -> list[Array]:
    """The positions of each mini-batch's rows. A prompt's responses stay together; the last may be smaller."""
    _, group = np.unique(batch.groups, return_inverse=True)
    number = group // prompts_each
    return [np.flatnonzero(number == index) for index in np.unique(number)]
