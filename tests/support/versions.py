"""Compare the engine's log-probs with the trainer's own, version by version."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from rollout.batch import Batch
from tests.support import naive
from tests.support.models import stock_model
from trainer.cluster.rollout import Replica


def stock_weights(worker):
    return {
        name: tensor.clone() for name, tensor in worker.training.models["actor"].full_weights(False)
    }


@torch.no_grad()
def log_probs_on_a_kept_cache(model, weights, prompt, tokens, versions, temperature=1.0):
    """Run stock transformers along a response on one KV cache, with each version's weights."""
    ids, cache, log_probs, start = torch.tensor([[*prompt, *tokens]]), None, [], 0
    for version, run in itertools.groupby(versions):
        count = len(list(run))
        end = len(prompt) - 1 + len(log_probs) + count
        model.load_state_dict(weights[version], strict=False)
        output = model(ids[:, start:end], past_key_values=cache, use_cache=True)
        every = (output.logits[0, -count:] / temperature).log_softmax(-1)
        log_probs += every[range(count), ids[0, end + 1 - count : end + 1]].tolist()
        cache, start = output.past_key_values, end
    return np.array(log_probs)


def assert_each_version_has_its_log_probs(workers, episodes, sampling, tolerance=1e-3):
    """Update the weights between slices.

    Stock transformers then scores each token with the weights of its version.
    """
    generator, ended = workers.generator, []
    lesson = Batch.of_rows([([5, 6], [7, 8, 9]), ([5, 6], [9, 8])])
    lesson = lesson.with_columns(
        advantages=np.array([1, 1, 1, -1, -1], dtype=np.float32), sampler_log_probs=np.full(5, -6.0)
    )
    generator.open(sampling, "test")
    weights = {}
    waiting, start_slice = list(episodes), Replica.start_slice
    with mock.patch.object(
        Replica, "start_slice", lambda replica, order: start_slice(replica, short(order))
    ):
        while waiting or generator.is_running:
            weights[workers.models.actor.version] = workers.group.run(stock_weights)[0]
            generator.load()
            # The same prompts come again under newer weights, and must not find their prefixes
            # cached.
            generator.submit(waiting[::2] if len(waiting) == len(episodes) else waiting)
            waiting = waiting[1::2] if len(waiting) == len(episodes) else []
            ended += generator.poll(groups=1)
            if len(weights) < 5:
                workers.update_actor(lesson, lr=0.02)
    batch = Batch.concat(ended)
    assert sorted(batch.ids.tolist()) == [episode.id for episode in episodes]
    assert any(len(set(row)) > 1 for row in batch.split(batch.weight_versions)), (
        "no response spans two versions"
    )
    model = stock_model(workers.models.roles["actor"].folder())
    if generator.settings.keeps_kv_cache:
        prompts = {episode.id: episode.prompt.token_ids for episode in episodes}
        rows = zip(
            batch.ids.tolist(),
            batch.split(batch.token_ids),
            batch.split(batch.weight_versions),
            strict=True,
        )
        expected = [
            log_probs_on_a_kept_cache(
                model, weights, prompts[key], tokens, versions, sampling.temperature
            )
            for key, tokens, versions in rows
        ]
        assert np.abs(np.concatenate(expected) - batch.sampler_log_probs).max() < tolerance
        return batch
    for version in np.unique(batch.weight_versions):
        model.load_state_dict(weights[version], strict=False)
        padded = naive.log_probs_and_entropy(model, batch, sampling.temperature)[0].detach()
        gaps = np.abs(
            np.concatenate([row[:n] for row, n in zip(padded, batch.lengths, strict=True)])
            - batch.sampler_log_probs
        )
        is_own = batch.weight_versions == version
        assert (
            gaps[is_own & batch.mask].max() < tolerance < 0.05 < gaps[~is_own & batch.mask].mean()
        )
    return batch


def short(order):
    return replace(order, seconds=min(order.seconds, 0.02))
