"""How much of a LoRA update reaches the engine, for two ways to merge it into bf16 weights."""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL
from rollout.models.files import model_folder
from trainer.data.published import DATA_SETS
from workers.runtime.rounding import round_without_bias

ROUNDINGS = {
    "to the nearest": lambda exact, seed: exact.bfloat16(),
    "without bias": lambda exact, seed: round_without_bias(exact, torch.bfloat16, str(seed)),
}


def log_probs(model: Any, rows: list[torch.Tensor]) -> torch.Tensor:
    """Computed in fp32, so that the rounding of the weights is the only noise."""
    return torch.cat(
        [
            model(row[None]).logits[0, :-1].log_softmax(-1).gather(-1, row[1:, None])[:, 0]
            for row in rows
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gsm8k", type=Path, help="a folder with GSM8K's train.jsonl, instead of the hub"
    )
    options = parser.parse_args()
    folder = model_folder(MODEL, "The model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(folder).float()
    problems = [row["extra_info"] for row in DATA_SETS["gsm8k"].build(options.gsm8k)["train"][:12]]
    rows = [
        torch.tensor(tokenizer.encode(f"{problem['question']}\n{problem['answer']}"))
        for problem in problems
    ]
    torch.manual_seed(0)
    adapted = get_peft_model(
        copy.deepcopy(base), LoraConfig(r=32, lora_alpha=32, target_modules="all-linear")
    )
    (-log_probs(adapted, rows[:4]).mean()).backward()
    merged, held_out = copy.deepcopy(base), rows[4:]
    with torch.no_grad():
        before = log_probs(base, held_out)
        layers = {
            name: layer
            for name, layer in adapted.base_model.model.named_modules()
            if hasattr(layer, "lora_B")
        }
        for rate in (1e-6, 1e-5, 1e-4, 1e-3):
            for up in (layer.lora_B["default"].weight for layer in layers.values()):
                up.copy_(-rate * up.grad.sign())  # Adam's first step.
            change = log_probs(adapted, held_out) - before
            print(f"One step at {rate:g} changes a log-prob by {change.abs().mean():.5f}.")
            for way, rounding in ROUNDINGS.items():
                for seed, (name, layer) in enumerate(layers.items()):
                    exact = layer.base_layer.weight + layer.get_delta_weight("default")
                    merged.get_submodule(name).weight.copy_(rounding(exact, seed))
                seen = log_probs(merged, held_out) - before
                share, gap = seen @ change / change.square().sum(), (seen - change).abs().mean()
                print(
                    f"  Rounded {way}, {share:.0%} of that arrives, and the gap is {gap:.5f}.",
                    flush=True,
                )


if __name__ == "__main__":
    main()
