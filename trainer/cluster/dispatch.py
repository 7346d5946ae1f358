"""Which rows go to which rank, in which micro-batches."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from config.compat.older_names import GLOBAL_CAPS
from config.schema import ACTOR, REF, REWARD_MODEL, ROLLOUT, Config, UpdateConfig
from rollout.batch import Array, Batch
from workers.batching.planning import Budget, cut_mini_batches, largest_group, plan_micro_batches
from workers.losses.aggregation import Totals
from workers.models.info import ModelInfo
from workers.optim.learner import MiniBatch

TOKEN_BUDGET = {"cuda": 16384, "cpu": 1024}
MINI_BATCH_PROMPTS = 256
# Before `_max_token_len_per_gpu` and `_micro_batch_size_per_gpu`, these start the keys of a role's budget.
UPDATE_KEYS = {"actor": f"{ACTOR}.ppo", "critic": "critic.ppo"}
PASS_KEYS = {
    "actor": f"{ROLLOUT}.log_prob",
    "ref": f"{REF}.log_prob",
    "critic": "critic.log_prob",
    "reward": f"{REWARD_MODEL}.forward",
}


def budget_key(keys: str) -> str:
    return f"{keys}_max_token_len_per_gpu"


def row_cap(config: Config, keys: str) -> int | None:
    """The most sequences of a micro-batch, where the launch line limits them."""
    is_lifted = config.value(GLOBAL_CAPS[f"{keys}_micro_batch_size"])
    return None if is_lifted else config.value(f"{keys}_micro_batch_size_per_gpu")


BUDGET_KEYS = [budget_key(keys) for keys in (*UPDATE_KEYS.values(), *PASS_KEYS.values())]


class MicroBatchSizes(NamedTuple):
    """In tokens per device: the largest micro-batch of a call, and its longest row with the prompt."""

    largest: int
    longest_row: int


class Dispatcher:
    def __init__(self, config: Config, facts: Mapping[str, ModelInfo], ranks: int, largest_cpu_budget: int) -> None:
        self.last_sizes: MicroBatchSizes | None = None
        self._largest_cpu_budget = largest_cpu_budget
        self._config = config
        self._facts = facts
        self._ranks = ranks

    def for_pass(self, role: str, batch: Batch) -> list[list[Batch]]:
        """Per rank, the micro-batches of a pass without gradients."""
        cap = row_cap(self._config, PASS_KEYS[role])
        if role == "critic":
            cap = cap or row_cap(self._config, UPDATE_KEYS[role])
        work = self._micro_batches(role, batch, self._budget(role, PASS_KEYS[role], cap, batch))
        self._note_sizes(role, [part for own in work for part in own])
        return work

    def for_update(self, role: str, config: UpdateConfig, batch: Batch, computed: Array) -> list[list[MiniBatch]]:
        """Per rank, its part of each mini-batch. Rows that are not `computed` count in the denominators alone."""
        budget = self._budget(role, UPDATE_KEYS[role], row_cap(self._config, UPDATE_KEYS[role]), batch)
        work: list[list[MiniBatch]] = [[] for _ in range(self._ranks)]
        trained = batch.row_sums(batch.mask)
        # A row that the teacher has nothing for counts as a sequence with no loss, but its tokens do not count.
        counted = trained if batch.teacher_prompts is None else trained * computed
        prompts = len(batch) if self._config.supervised else config.ppo_mini_batch_size or MINI_BATCH_PROMPTS
        for rows in cut_mini_batches(batch, prompts):
            totals = Totals(int(counted[rows].sum()), int(np.count_nonzero(trained[rows])))
            for own, part in zip(work, self._micro_batches(role, batch, budget, rows[computed[rows]]), strict=True):
                own.append(MiniBatch(part, totals))
        self._note_sizes(role, [part for own in work for mini_batch in own for part in mini_batch.micro_batches])
        return work

    def sequence_ranks(self, role: str) -> int:
        """That many neighbours get the same micro-batches, and give the same answers."""
        return self._facts_of(role).sequence_ranks

    def _facts_of(self, role: str) -> ModelInfo:
        return self._facts.get(role) or self._facts["actor"]  # Under LoRA, the actor is its own reference.

    def _micro_batches(self, role: str, batch: Batch, budget: Budget, rows: Array | None = None) -> list[list[Batch]]:
        rows = np.arange(len(batch)) if rows is None else rows
        sharers = self.sequence_ranks(role)
        plan = plan_micro_batches(batch.only("teacher_prompts").take(rows), self._ranks // sharers, budget)
        shares = [[batch.take(rows[part]) for part in own] for own in plan]
        return [share for share in shares for _ in range(sharers)]

    def _note_sizes(self, role: str, micro_batches: list[Batch]) -> None:
        parts, ranks = [part for part in micro_batches if len(part)], self.sequence_ranks(role)
        largest = max(map(_packed_tokens, parts), default=0)
        longest_row = max((int((part.lengths + part.prompt_lengths).max()) for part in parts), default=0)
        self.last_sizes = MicroBatchSizes(largest // ranks, longest_row // ranks)

    def _budget(self, role: str, keys: str, rows: int | None, batch: Batch) -> Budget:
        facts = self._facts_of(role)
        teacher = self._facts.get("teacher") if keys == UPDATE_KEYS["actor"] else None
        rows = 1 if facts.unpackable_because or (teacher and teacher.unpackable_because) else rows
        tokens = self._config.value(budget_key(keys))
        if not tokens and self._config.trainer.device == "cpu":
            # A CPU gains nothing from large micro-batches, except that a whole group computes its prompt once.
            whole_group = math.ceil(largest_group(batch) / facts.sequence_ranks)
            tokens = min(max(whole_group, TOKEN_BUDGET["cpu"]), self._largest_cpu_budget)
        tokens = tokens or TOKEN_BUDGET["cuda"]
        return Budget(tokens * facts.sequence_ranks, rows, facts.token_flops / facts.key_flops)


def _packed_tokens(rows: Batch) -> int:
    return int(rows.lengths.sum()) + sum(len(prompt.token_ids) for prompt in rows.prompts.values())


def epoch_order(mini_batches: int, config: UpdateConfig, seed: int) -> list[int]:
    """The first epoch needs no shuffling: the prompts were drawn in a random order."""
    random, first = np.random.default_rng(seed), np.arange(mini_batches)
    later = [random.permutation(first) if config.shuffle else first for _ in range(config.ppo_epochs - 1)]
    return np.concatenate([first, *later]).tolist()


def balance_metrics(batch: Batch, work: list[list[MiniBatch]]) -> dict[str, float]:
    """Tokens per rank: had the rows been dealt in their order, and as they were dealt."""

    def tokens(rows: Batch) -> Array:
        return rows.lengths + rows.prompt_lengths

    plain = [int(share.sum()) for share in np.array_split(tokens(batch), len(work))]
    dealt = [sum(int(tokens(rows).sum()) for part in own for rows in part.micro_batches) for own in work]
    metrics = {
        "min": min(plain),
        "max": max(plain),
        "minmax_diff": max(plain) - min(plain),
        "mean": sum(plain) / len(work),
    }
    metrics |= {"balanced_min": min(dealt), "balanced_max": max(dealt)}
    return {f"global_seqlen/{name}": value for name, value in metrics.items()}


def token_metrics(batch: Batch, work: list[list[MiniBatch]]) -> dict[str, float]:
    """What becomes of the tokens of one batch that is padded to its longest prompt and its longest response."""
    parts = [rows for own in work for part in own for rows in part.micro_batches]
    padded = len(batch) * (batch.prompt_lengths.max() + batch.lengths.max())
    real, needed = (sum((rows.prompt_lengths + rows.lengths).sum() for rows in some) for some in ([batch], parts))
    computed = sum(map(_packed_tokens, parts))
    counts = {"padding": padded - real, "skipped": real - needed, "shared": needed - computed, "computed": computed}
    return {f"update_tokens/{name}": int(count) for name, count in counts.items()}
