"""On one GPU: the packed, prompt-sharing gradient against the naive one, and the time and memory of both.

It needs only torch (2.11 or later) and transformers. Weights are random. With --shapes tiny it also runs on a CPU.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.shapes import SHAPES
from rollout.batch import Batch
from workers.attention import choose_kernel
from workers.model import PolicyModel
from workers.packing import pack
from workers.planning import Budget, plan_micro_batches
from workers.rate import matmul_rate

SAMPLES = 8
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# Relative to the whole gradient's norm.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def random_batch(vocabulary: int, prompts: int, prompt_length: int, longest: int) -> Batch:
    random, rows = np.random.default_rng(0), []
    for prompt in random.integers(vocabulary, size=(prompts, prompt_length)):
        rows += [
            (prompt, random.integers(vocabulary, size=random.integers(longest // 4, longest))) for _ in range(SAMPLES)
        ]
    batch = Batch.of_rows(rows)  # type: ignore[arg-type]
    return batch.with_columns(
        advantages=batch.spread(random.normal(size=len(batch))).astype(np.float32) / len(batch.mask)
    )


def naive(model: PolicyModel, batch: Batch, tokens: int) -> None:
    """Padded rows through the model's own attention. The head runs on the responses."""
    model.use_kernel(None)
    size = max(1, tokens // int(batch.lengths.max() + batch.prompt_lengths.max()))
    for part in (batch.take(range(start, min(start + size, len(batch)))) for start in range(0, len(batch), size)):
        ids, weights = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, part.split(column))), batch_first=True).to(DEVICE)
            for column in (part.token_ids, part.advantages)
        )
        prompts = torch.tensor(np.stack([part.prompts[draw].token_ids for draw in part.groups]), device=DEVICE)
        logits = model.network(
            torch.cat([prompts, ids], dim=1), use_cache=False, logits_to_keep=ids.shape[1] + 1
        ).logits
        losses = torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1).float(), ids.flatten().long(), reduction="none"
        )
        (losses * weights.flatten()).sum().backward()


def packed(model: PolicyModel, batch: Batch, tokens: int) -> None:
    network, device = model.network, torch.device(DEVICE)
    model.use_kernel(
        choose_kernel(device, network.dtype, network.config.hidden_size // network.config.num_attention_heads)
    )
    for part in map(batch.take, plan_micro_batches(batch, 1, Budget(tokens))[0]):
        (-model(pack(part, device))[0] * torch.tensor(part.advantages, device=device)).sum().backward()


def measured(way: Callable[..., None], model: PolicyModel, *arguments: Any) -> tuple[torch.Tensor, float, float]:
    """The gradient, the seconds, and the peak in GiB, of the second of two runs."""
    for _ in range(2):
        model.zero_grad()
        if ON_GPU:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        way(model, *arguments)
        if ON_GPU:
            torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None]).float(), seconds, peak


def useful_flops(model: PolicyModel, batch: Batch) -> float:
    """Of the matrices alone: each prompt once, and the head on the responses."""
    head = model.network.get_output_embeddings().weight.numel()
    blocks = sum(parameter.numel() for parameter in model.network.model.layers.parameters())
    return 6 * (blocks * (len(batch.mask) + batch.prompt_lengths.sum() / SAMPLES) + head * len(batch.mask))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=["tiny", "0.5B", "1.5B"], default=["0.5B", "1.5B"])
    for name, default in {"prompts": 8, "prompt-length": 256, "longest-response": 512, "tokens": 8192}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, failed = parser.parse_args(), False
    if not ON_GPU and options.shapes != ["tiny"]:
        sys.exit("There is no GPU here. On a CPU, try --shapes tiny.")
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    rate = matmul_rate(torch.device(DEVICE), dtype)
    for shape in options.shapes:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            model = PolicyModel(AutoModelForCausalLM.from_config(SHAPES[shape], dtype=dtype), temperature=1)
        batch = random_batch(SHAPES[shape].vocab_size, options.prompts, options.prompt_length, options.longest_response)
        (expected, slow, large), (found, fast, small) = (
            measured(way, model, batch, options.tokens) for way in (naive, packed)
        )
        error = float((found - expected).norm() / expected.norm())
        failed |= not error < TOLERANCES[dtype]
        kernel, share = getattr(model.kernel, "__name__", ""), useful_flops(model, batch) / fast / rate
        print(
            f"{shape} in {dtype} on {DEVICE}, with {kernel}: the gradients differ by {error:.1e}. Packed takes "
            f"{fast:.3f} s and {small:.1f} GiB, naive {slow:.3f} s and {large:.1f} GiB: {slow / fast:.2f} times as "
            f"fast (target 2), at {share:.0%} of the device's measured rate (target 45%)."
        )
    sys.exit("The gradients differ by more than rounding explains." if failed else 0)


if __name__ == "__main__":
    main()
