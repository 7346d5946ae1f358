"""Each engine samples from an adapter on every linear layer as stock peft does."""

import itertools

import numpy as np
import pytest

from rollout.engines.base import Request, Sampling
from rollout.engines.vllm.lora_support import obstacle_to_head_adapters
from rollout.models.linear_layers import HEAD_LAYER, adaptable_layers
from tests.support.adapter_contract import having_slots, peft_log_probs, run, save_adapter
from tests.support.launches import ROLLOUT, needs_vllm
from tests.support.workers import local_workers
from tests.zoo.checkpoints import REFERENCE, stock_model
from tests.zoo.families import FAMILIES
from tests.zoo.test_vllm import WITHOUT_TORCHVISION, in_a_new_process, provide_torchvision
from trainer.cluster.engine_choice import needs_bf16_on_a_cpu

pytestmark = pytest.mark.slow
LIMIT = {"fp32": 1e-4, "bf16": 0.04}


def gap(source, engine, folder):
    """Return the mean error of the log-probs, as a share of the limit for the precision."""
    model = stock_model(source / REFERENCE)
    media = [
        getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")
    ]
    layers = list(adaptable_layers(model))
    if engine == "vllm" and obstacle_to_head_adapters(model.config):
        layers.remove(HEAD_LAYER)
    precision = "bf16" if engine == "vllm" and needs_bf16_on_a_cpu(model.config) else "fp32"
    adapter = save_adapter(folder, model, target_modules=layers)
    requests = [
        Request(n, tuple(range(10 + n, 50)), Sampling(12, adapter=adapter if n % 3 else None), n)
        for n in range(6)
    ]
    options = [f"{ROLLOUT}.name={engine}", f"trainer.precision={precision}"]
    with having_slots(), local_workers(source, *options, has_images=False) as workers:
        workers.group.sync_weights()
        ended = run(workers.group.worker.generation.engine, *requests)
    assert [done.error for done in ended] == [None] * len(requests)
    errors = []
    for request, done in zip(requests, ended, strict=True):
        # Stock transformers reads the token of an image in its own way.
        text = list(itertools.takewhile(lambda token: token not in media, done.token_ids))
        expected = peft_log_probs(stock_model(source / REFERENCE), request, text)
        errors += [
            abs(ours - theirs) for ours, theirs in zip(done.log_probs, expected, strict=False)
        ]
    return np.mean(errors) / LIMIT[precision]


def test_the_built_in_engine(zoo, family, tmp_path):
    assert gap(zoo(family), "hf", tmp_path) < 1


@needs_vllm
def test_vllm(zoo, family, monkeypatch, tmp_path):
    if FAMILIES[family].processor and family not in WITHOUT_TORCHVISION:
        provide_torchvision(monkeypatch)
        assert in_a_new_process(gap, zoo(family), "vllm", tmp_path) < 1
    else:
        assert gap(zoo(family), "vllm", tmp_path) < 1
