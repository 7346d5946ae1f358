"""What every engine must do with adapters. It runs inside a worker, on all ranks at once."""

import json
import shutil
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from rollout.engines.base import Request, Sampling
from rollout.engines.resumable import RequestChanges, ResumableRequests
from rollout.engines.settings import AdapterLimits
from tests.support.engine_contract import LONG_PROMPT
from tests.support.models import stock_model

LIMITS = AdapterLimits(most_at_once=3, max_rank=12)
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "all": {"r": 12, "target_modules": [*LINEARS, "lm_head"]},
    "head": {"r": 3, "target_modules": ["lm_head"]},
    "some": {"target_modules": ["v_proj", "up_proj"], "rank_pattern": {"v_proj": 7}},
    "stabilized": {"target_modules": LINEARS, "use_rslora": True},
}
WEIGHTS = "adapter_model.safetensors"


def having_slots():
    """Give the engines that start within this context the limits above."""
    return mock.patch.object(AdapterLimits, "of", lambda _: LIMITS)


def save_adapter(folder, model, seed=0, **settings):
    """By stock peft, and with no zeros in it."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False} | settings)
    with warnings.catch_warnings(action="ignore"):  # It warns of a tied head.
        peft.get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def write_adapters(root, model):
    for seed, (name, settings) in enumerate(ADAPTERS.items()):
        save_adapter(root / name, stock_model(model), seed, **settings)
    save_adapter(root / "wide", stock_model(model), r=13, target_modules=["q_proj"])
    weights = load_file(root / "all" / WEIGHTS)
    for name, change in {
        "nan": lambda tensor: tensor * torch.nan,
        "huge": lambda tensor: tensor * 1e25,
        "other_model": lambda tensor: tensor[:, :-1].contiguous(),
    }.items():
        changed = {key: change(tensor) for key, tensor in weights.items()}
        save_file(changed, shutil.copytree(root / "all", root / name) / WEIGHTS)
    (shutil.copytree(root / "all", root / "cut") / WEIGHTS).write_bytes(b"\x10\0\0")
    settings = shutil.copytree(root / "all", root / "no_alpha") / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"lora_alpha": None}))
    return root


def peft_log_probs(model, request, token_ids):
    import peft

    if adapter := request.sampling.adapter:
        # On loading, peft may take a layer's name for experts too. Those must start at zero.
        config = peft.LoraConfig.from_pretrained(adapter)
        config.init_lora_weights = True
        with warnings.catch_warnings(action="ignore"):
            model = peft.PeftModel.from_pretrained(model, adapter, config=config).eval()
    logits = model(torch.tensor([[*request.prompt_ids, *token_ids]])).logits[0]
    log_probs = (logits[len(request.prompt_ids) - 1 : -1] / request.sampling.temperature).float()
    return log_probs.log_softmax(-1)[range(len(token_ids)), token_ids].tolist()


def mixed_requests(root):
    """Equal prompts for the base and for more adapters than slots, with no two in a row alike."""
    adapters = [None, *(str(root / name) for name in ADAPTERS)]
    prompts = [LONG_PROMPT, LONG_PROMPT, (*LONG_PROMPT[:35], 7)]
    return [
        Request(10 * n + m, prompt, Sampling(5 + m, (), 0.7 + m / 10, adapter=adapter), 10 * n + m)
        for n, prompt in enumerate(prompts)
        for m, adapter in enumerate(adapters)
    ]


def check_adapters(worker, root):
    worker.sync_weights()
    engine, folder = worker.generation.engine, worker.training.roles["actor"].folder()
    requests = mixed_requests(root)
    together = run(engine, *requests)
    for request, done in list(zip(requests, together, strict=True))[5:]:
        expected = peft_log_probs(stock_model(folder), request, done.token_ids)
        assert done.log_probs == pytest.approx(expected, abs=1e-3)

    def assert_the_same(ended):
        for done, expected in zip(ended, together, strict=True):
            assert (done.error, done.token_ids) == (None, expected.token_ids)
            assert done.log_probs == pytest.approx(expected.log_probs, abs=1e-3)

    # Each finds the prefixes that the others have left in the cache.
    assert_the_same([run(engine, request)[0] for request in requests])

    # One step serves the base and as many adapters as there are slots.
    for request in requests:
        engine.add(request)
    engine.step()
    running = engine.running([request.id for request in requests])
    assert len({state.request.sampling.adapter for state in running}) == 1 + LIMITS.most_at_once
    actor = worker.training.models["actor"]
    engine.load(actor.full_weights(engine.uses_checkpoint_names), 1)
    assert_the_same(run(engine, *requests, are_added=True))

    engine.sleep()
    engine.wake("weights")
    engine.load(actor.full_weights(engine.uses_checkpoint_names), 2)
    engine.wake("kv_cache")
    assert_the_same(run(engine, *requests))

    causes = {
        "gone": "there is no",
        "cut": "is damaged",
        "no_alpha": "is damaged",
        "wide": "has the rank 13",
        "nan": "weights that are not finite",
        "huge": "log-probs that are not finite",
        "other_model": "is for another model",
    }
    bad = [
        Request(100 + n, LONG_PROMPT * 2, Sampling(4, adapter=str(root / name)), 0)
        for n, name in enumerate(causes)
    ]
    ended = run(engine, *bad, *requests)
    for done, cause in zip(ended, causes.values(), strict=False):
        assert cause in done.error
        assert not done.token_ids
    assert_the_same(ended[len(bad) :])
    # No value that is not finite stays behind in the KV cache.
    run(engine, *(replace(bad[5], id=n, prompt_ids=(9 + n,) * 60) for n in range(200, 240)))
    engine.clear_prefix_cache()
    assert_the_same(run(engine, *requests))

    resumable, paused = ResumableRequests(engine), {}
    resumable.apply(RequestChanges([(replace(one, keeps_seed=True), None) for one in requests], []))
    while len(resumable):
        paused |= {done.id: done for _ in range(3) for done in resumable.step()}
        resumable.pause()
    assert_the_same([paused[request.id] for request in requests])
    return True


def check_a_folder_that_one_rank_lacks(worker, root):
    worker.sync_weights()
    adapter = root / ("gone" if dist.get_rank() else "all")
    [done] = run(worker.generation.engine, Request(0, (5, 6), Sampling(4, adapter=str(adapter)), 0))
    return done.error


def run(engine, *requests, are_added=False):
    for request in () if are_added else requests:
        engine.add(request)
    ended = {}
    for _ in range(200):
        ended |= {done.id: done for done in engine.step()}
        if len(ended) == len(requests):
            break
    return [ended[request.id] for request in requests]
