"""A request that keeps its KV cache under new weights, beside stock transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers as tf

from benchmarks.gpu import machine
from rollout.engines.base import Request, Sampling
from rollout.engines.builtin.engine import BuiltinEngine, Limits
from rollout.engines.resumable import RequestChanges, ResumableRequests
from rollout.models.meta_model import build_meta_model, stored_tensors

PROMPT, TOKENS_PER_VERSION = tuple(range(10, 50)), 4
LARGEST_GAP = 1e-3


@torch.no_grad()
def check_kept_cache(folder: Path) -> dict[str, Any]:
    """It runs in fp32, since rounding to bf16 could hide a cache that was computed again."""
    device = torch.device(machine.device())
    stock = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    versions = [
        {name: factor * tensor for name, tensor in stored_tensors(stock).items()}
        for factor in (1, 2)
    ]
    model = build_meta_model(tf.AutoConfig.from_pretrained(folder), torch.float32, False)
    engine = BuiltinEngine(model, device, Limits(1))
    requests = ResumableRequests(engine, keeps_kv_cache=True)
    request = Request(0, PROMPT, Sampling(2 * TOKENS_PER_VERSION), seed=0)
    requests.apply(RequestChanges([(request, None)], []))
    ended = []
    for version, weights in enumerate(versions):
        requests.hold()
        engine.load(weights.items(), version)
        ended += [done for _ in range(TOKENS_PER_VERSION) for done in requests.step()]
    [done] = ended
    inputs = list(PROMPT)
    cache = None
    gap = 0.0
    for token, log_prob, version in zip(done.token_ids, done.log_probs, done.versions, strict=True):
        stock.load_state_dict(versions[version], strict=False)
        output = stock(torch.tensor([inputs], device=device), past_key_values=cache, use_cache=True)
        expected = output.logits[0, -1].log_softmax(-1)[token].item()
        gap += abs(expected - log_prob) / len(done.token_ids)
        inputs, cache = [token], output.past_key_values
    return {
        "log_prob_gap": gap,
        "failures": [] if gap < LARGEST_GAP else ["its log-probs are not those of that cache"],
    }
