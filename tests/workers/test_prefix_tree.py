"""Shared prefixes of any depth give the gradient that separate rows give on stock transformers."""

import numpy as np
import pytest
import torch

from rollout.batch import Batch, Prompt
from rollout.image_input import ImageInput
from tests.support import naive
from tests.support.agents import trained_with_contexts
from tests.support.launches import ACTOR
from tests.support.models import stock_model
from tests.support.workers import RecordingWorker, local_workers
from workers.batching.packing import pack
from workers.batching.planning import TokenBudget, plan_micro_batches
from workers.batching.prefix_tree import FEWEST_SHARED_TOKENS, PrefixTree


def branching_batch():
    """Two groups. Their rows open with one system prompt, and go back to random earlier tokens."""
    random, rows, columns = np.random.default_rng(0), [], {"mask": [], "restarts": [], "forks": []}
    system = random.integers(2, 300, 20).tolist()
    for row in range(5):
        opens_own_context = row < 3
        tokens = [*system, 7] if opens_own_context else []
        mask, forks = [False] * len(tokens), [0] * len(tokens)
        for turn in range(4):
            given, sampled = random.integers(0, 20), random.integers(1, 9)
            forks += [
                random.integers(0, len(tokens) + (not opens_own_context)) * (turn > 0),
                *[0] * (given + sampled - 1),
            ]
            tokens += random.integers(2, 300, given + sampled).tolist()
            mask += [False] * given + [True] * sampled
        rows.append(([3, 4] if opens_own_context else [*system, 9, 9], tokens))
        columns["mask"] += mask
        columns["forks"] += forks
        columns["restarts"] += [opens_own_context, *[False] * (len(tokens) - 1)]
    batch = Batch.of_rows(rows).with_columns(
        **{name: np.array(column) for name, column in columns.items()}
    )
    return batch.with_columns(advantages=random.normal(size=len(batch.mask)).astype(np.float32))


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "qwen3_5", pytest.param("gpt_oss", marks=pytest.mark.slow)]
)
def test_the_gradient_is_that_of_a_row_for_each_token(tiny_model, family):
    batch = branching_batch()
    with local_workers(
        tiny_model(family), f"{ACTOR}.ppo_max_token_len_per_gpu=999", worker_class=RecordingWorker
    ) as workers:
        metrics = workers.update_actor(batch, lr=0)
        [found] = workers.group.gradients("actor")[0]
    sequences = [
        sequence for row in range(len(batch)) for sequence in trained_with_contexts(batch, row)
    ]
    apart = Batch.of_rows([(sequence[:-1], sequence[-1:]) for sequence in sequences])
    model = stock_model(tiny_model(family))
    log_probs = naive.log_probs_and_entropy(model, apart)[0][:, 0]
    expected = naive.gradients(
        model, -(log_probs * torch.tensor(batch.advantages[batch.mask])).mean()
    )
    assert naive.relative_error(found, expected) < 1e-4
    computed, shared = metrics["update_tokens/computed"], metrics["update_tokens/shared"]
    distinct_inputs = {
        sequence[:length] for sequence in sequences for length in range(1, len(sequence))
    }
    last_tokens = sum(map(len, batch.branches()))
    assert 0 <= computed - last_tokens - len(distinct_inputs) < FEWEST_SHARED_TOKENS
    assert computed + shared == batch.unshared_lengths.sum()
    assert metrics["update_tokens/padding"] >= 0


def test_siblings_that_share_a_long_system_prompt_stay_in_one_micro_batch():
    rows = [([3], [*range(1000), 2000 + row, 5, 6]) for row in range(4)]
    batch = Batch.of_rows(rows)
    batch = batch.with_columns(restarts=batch.token_ids == 0, mask=batch.token_ids >= 2000)
    assert plan_micro_batches(batch, 1, TokenBudget(1300)) == [[[0, 1, 2, 3]]]
    assert pack(batch, torch.device("cpu")).input_ids.shape == (1, 1000 + 4 * 2)


def test_equal_tokens_are_shared_only_if_their_images_are_equal_too():
    def prompt(group_id, digest):
        image = ImageInput(np.zeros(0), (), (), digest, places=np.arange(20, 40))
        return Prompt(group_id, np.array([*[1] * 50, group_id]), image_inputs=(image,))

    batch = Batch.of_rows([([number], [5]) for number in range(3)])
    tree = PrefixTree(
        batch.with_columns(prompts={n: prompt(n, digest) for n, digest in enumerate("aab")})
    )
    assert tree.length == 20 + 2 * 30 + 3
    assert sorted(image.digest for image in tree.images) == ["a", "b"]
