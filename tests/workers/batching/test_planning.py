"""The planning of micro-batches and mini-batches, and packing, on random batches."""

import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from config.schema import ActorConfig
from rollout.batch import Batch
from trainer.algorithms.mini_batches import mini_batch_masks
from workers.batching.packing import pack
from workers.batching.planning import (
    GATHERED_KEY,
    TokenBudget,
    largest_group,
    plan_micro_batches,
)

tokens = st.integers(0, 999)
groups = st.tuples(
    st.lists(tokens, min_size=1, max_size=30),
    st.lists(st.lists(tokens, max_size=40), min_size=1, max_size=6),
)
batches = st.lists(groups, min_size=1, max_size=8).map(
    lambda examples: Batch.of_rows(
        [(prompt, response) for prompt, responses in examples for response in responses]
    )
)


@given(batches)
def test_at_the_size_of_the_largest_group_no_prompt_is_repeated(batch):
    [plan] = plan_micro_batches(batch, 1, TokenBudget(math.ceil(largest_group(batch))))
    assert sum(len(batch.take(rows).prompts) for rows in plan) == len(batch.prompts)


@given(batches, st.integers(1, 9), st.integers(1, 300), st.none() | st.integers(1, 5))
def test_a_plan_holds_each_row_once_within_the_budget(batch, ranks, token_limit, row_limit):
    plan = plan_micro_batches(batch, ranks, TokenBudget(token_limit, row_limit, attention_span=100))
    assert len(plan) == ranks
    assert sorted(row for rank_plan in plan for rows in rank_plan for row in rows) == list(
        range(len(batch))
    )
    assert all(any(step) for step in zip(*plan, strict=True))
    for rows in (rows for rank_plan in plan for rows in rank_plan if len(rows) > 1):
        part = batch.take(rows)
        prompts = sum(len(prompt.token_ids) for prompt in part.prompts.values())
        assert (
            prompts + part.lengths.sum() + GATHERED_KEY * part.prompt_lengths.sum() <= token_limit
        )
        assert len(rows) <= (row_limit or len(rows))


def test_groups_stay_together_when_that_is_balanced_and_split_when_it_is_not():
    batch = Batch.of_rows([([prompt] * 50, [1] * 20) for prompt in range(4) for _ in range(4)])
    assert sorted(plan_micro_batches(batch, 4, TokenBudget(1000))) == [
        [list(range(n, n + 4))] for n in (0, 4, 8, 12)
    ]
    plans = plan_micro_batches(batch.take(range(4)), 2, TokenBudget(1000))
    assert [len(rank_plan[0]) for rank_plan in plans] == [2, 2]


@given(batches, st.integers(1, 4))
def test_mini_batches_are_cut_by_prompt(batch, size):
    masks = mini_batch_masks(batch, ActorConfig(ppo_mini_batch_size=size))
    parts = [set(batch.groups[members]) for members in masks]
    assert sum(map(len, parts)) == len(batch.prompts)
    assert all(len(part) == size for part in parts[:-1])


@given(batches, st.randoms())
def test_each_packed_token_sees_exactly_its_own_past(batch, random):
    batch = batch.take(random.sample(range(len(batch)), len(batch)))
    batch = batch.with_columns(
        mask=np.array([random.random() < 0.8 for _ in batch.mask], dtype=bool)
    )
    packed = pack(batch, torch.device("cpu"))
    sequence, segments = packed.input_ids[0], packed.segments
    pasts = []
    for queries, keys in zip(
        segments.query_lengths, segments.key_index.split(segments.key_lengths), strict=True
    ):
        pasts += [
            sequence[keys[: len(keys) - queries + index + 1]].tolist() for index in range(queries)
        ]
    assert [len(past) - 1 for past in pasts] == packed.position_ids[0].tolist()

    rows = zip(batch.groups, batch.split(batch.token_ids), batch.split(batch.mask), strict=True)
    expected = [
        ([*batch.prompts[group_id].token_ids, *response[:index]], response[index])
        for group_id, response, mask in rows
        for index in np.flatnonzero(mask)
    ]
    contexts = [pasts[index] for index in packed.predictors]
    assert list(zip(contexts, packed.targets.tolist(), strict=True)) == expected
    prompt_tokens = sum(len(prompt.token_ids) for prompt in batch.prompts.values())
    assert len(sequence) <= prompt_tokens + np.maximum(batch.lengths - 1, 0).sum()
