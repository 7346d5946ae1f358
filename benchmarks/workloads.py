"""The work that both sides do: GRPO on GSM8K questions, and on the demo's arithmetic."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP, SAMPLES_PER_PROMPT = 8, 8
SFT_EXAMPLES_PER_STEP, SFT_RATE = 32, 1e-5
PAIRS_PER_STEP, PREFERENCE_RATE = 8, 1e-6


@dataclass(frozen=True)
class Workload:
    worked_examples: int = 0
    reward: str = "hash"
    """`hash` gives every group a signal, and `accuracy` checks the last number."""
    kl_coef: float = 0.0
    new_tokens: int = 128
    learning_rate: float = 1e-6


WORKLOADS = {
    "dense": Workload(),
    "long-prompt": Workload(worked_examples=3),
    "gsm8k": Workload(reward="accuracy"),
    "dense-kl": Workload(kl_coef=0.001),
}
ALL_WORKLOADS = WORKLOADS | {"demo": Workload(reward="accuracy", new_tokens=16, learning_rate=1e-5)}
ACCURACY = "val-core/arithmetic/acc/mean@1"


def compute_score(data_source: str, solution_str: str, ground_truth: str) -> float:
    if data_source == "hash":
        return zlib.crc32(solution_str.encode()) / 2**32
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", solution_str)
    return float(bool(numbers) and float(numbers[-1].replace(",", "")) == float(ground_truth))


def gsm8k_rows(workload: Workload, steps: int, source: Path | None) -> list[dict[str, Any]]:
    from trainer.data.examples import verl_row
    from trainer.data.published import DATA_SETS

    problems, shots, rows = DATA_SETS["gsm8k"].build(source)["train"], workload.worked_examples, []
    for index, problem in enumerate(problems[: steps * PROMPTS_PER_STEP]):
        # Each question has worked examples of its own, so that only its own samples share a prefix.
        examples = [problems[-1 - index * shots - shot]["extra_info"] for shot in range(shots)]
        text = "".join(f"{example['question']}\n{example['answer']}\n\n" for example in examples)
        text += (
            f"{problem['extra_info']['question']}\nWork it out and end with #### and the number."
        )
        rows.append(
            verl_row(workload.reward, text, problem["reward_model"]["ground_truth"], index=index)
        )
    return rows
