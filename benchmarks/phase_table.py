"""Where a step's time goes on each side, beside the least that the machine's rates allow."""

import torch

from benchmarks.machine_limit import PRECISION
from benchmarks.sides import Run
from benchmarks.workloads import MODEL, PROMPTS_PER_STEP, SAMPLES_PER_PROMPT
from config.schema import ModelConfig
from rollout.models.files import model_folder
from rollout.models.meta_model import build_meta_model, read_architecture

TIMERS = {
    "Prefill": "prefill",
    "Decode": "decode",
    "Weight sync": "update_weights",
    "Forward": "forward",
    "Backward": "backward",
    "Optimizer": "optimizer",
}
WEIGHT_BYTES = 2 if PRECISION == "bf16" else 4
# The norm reads the gradient. AdamW then reads it again, and reads and writes the weight and two
# moments.
OPTIMIZER_BYTES = 8 * 4


def phase_table(tandem: Run, trl: Run, flops: float, bandwidth: float) -> str:
    """Return a Markdown table of each side's median step."""
    least = floors(tandem.median_step, flops, bandwidth)
    steps = (tandem.median_step, trl.median_step)
    rows = {
        name: [least[name], *(step.get(f"timing_s/{timer}", 0) for step in steps)]
        for name, timer in TIMERS.items()
    }
    timed = [sum(column) for column in zip(*rows.values(), strict=True)]
    whole = [timed[0], *(step["timing_s/step"] for step in steps)]
    rows |= {
        "The rest": [total - part for total, part in zip(whole, timed, strict=True)],
        "The step": whole,
    }
    lines = [
        f"| {name} | {' | '.join(f'{seconds:.1f}' for seconds in row)} |"
        for name, row in rows.items()
    ]
    summary = (
        f"The floor is {whole[0] / whole[1]:.0%} of Tandem's step, and {whole[2] / whole[0]:.1f} "
        "times as fast as TRL."
    )
    return "\n".join(["| Seconds | Floor | Tandem | TRL |", "|---|---|---|---|", *lines, summary])


def floors(step: dict[str, float], flops: float, bandwidth: float) -> dict[str, float]:
    """Return each phase's seconds at the machine's best rates, with each prompt computed once."""
    architecture = read_architecture(model_folder(MODEL, "The model"), ModelConfig())
    weights = build_meta_model(architecture, torch.float32, False).num_parameters()
    # The embedding is also the head.
    in_blocks = weights - architecture.vocab_size * architecture.hidden_size
    per_key = 4 * architecture.num_hidden_layers * architecture.hidden_size
    prompt, response = step["prompt_length/mean"], step["response_length/mean"]
    prefill = PROMPTS_PER_STEP * prompt * (2 * in_blocks + per_key * prompt / 2)
    decode = (
        PROMPTS_PER_STEP
        * SAMPLES_PER_PROMPT
        * response
        * (2 * weights + per_key * (prompt + response / 2))
    )
    update = 1e12 * step.get("perf/tflop/actor", 0)
    return {
        "Prefill": prefill / flops,
        "Decode": max(
            decode / flops, step["response_length/max"] * weights * WEIGHT_BYTES / bandwidth
        ),
        "Weight sync": weights * (4 + WEIGHT_BYTES) / bandwidth,
        "Forward": update / 3 / flops,
        "Backward": 2 * update / 3 / flops,
        "Optimizer": weights * OPTIMIZER_BYTES / bandwidth,
    }
