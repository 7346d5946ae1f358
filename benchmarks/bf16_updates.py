"""How much a published model learns in its first steps, if computation sees its weights in bf16.

The arithmetic is fp32 on every side, so that the weights' rounding is the only difference.
"""

import random
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL
from rollout.models.files import model_folder
from workers.runtime.rounding import dither

SIDES = ("fp32", "bf16 to the nearest", "bf16 with dithering")
BATCH_ROWS, HELD_OUT_ROWS = 4, 32
STEPS = 5


def sums(tokenizer: Any, numbers: random.Random, count: int) -> Tensor:
    """Return rows such as 12+34=46, which have equal lengths and end in two tokens of answer."""
    pairs = [(numbers.randrange(10, 50), numbers.randrange(10, 50)) for _ in range(count)]
    return torch.tensor(
        [tokenizer.encode(f"{left}+{right}={left + right}") for left, right in pairs]
    )


def loss(model: Any, rows: Tensor) -> Tensor:
    logits = model(rows[:, :-1], logits_to_keep=2).logits
    return torch.nn.functional.cross_entropy(logits.mT, rows[:, -2:])


def gain(side: str, seed: int, rate: float) -> float:
    """Return how far the held-out loss falls."""
    folder, numbers = model_folder(MODEL, "The model"), random.Random(seed)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).float()
    masters = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for name, master in masters.items() if side == SIDES[2] else ():
        dither(master, f"{seed}/{name}")
    optimizer = torch.optim.AdamW(masters.values(), rate, fused=True)
    held_out = sums(tokenizer, numbers, HELD_OUT_ROWS)
    with torch.no_grad():
        before = loss(model, held_out)
    for _ in range(STEPS):
        loss(model, sums(tokenizer, numbers, BATCH_ROWS)).backward()
        for name, weight in model.named_parameters():
            masters[name].grad, weight.grad = weight.grad, None
        optimizer.step()
        optimizer.zero_grad()
        for name, weight in model.named_parameters():
            weight.detach().copy_(masters[name] if side == "fp32" else masters[name].bfloat16())
    with torch.no_grad():
        return float(before - loss(model, held_out))


def main() -> None:
    for rate in (1e-6, 1e-5):
        for side in SIDES:
            gains = [f"{gain(side, seed, rate):.4f}" for seed in (1, 2, 3)]
            print(
                f"At {rate:g}, in {side}, the held-out loss falls by {', '.join(gains)}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
