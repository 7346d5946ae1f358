"""Time Tandem and TRL on the same work, one after the other."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import sft
from benchmarks.machine_limit import DEVICE, PRECISION, matmul_flops
from benchmarks.sides import Run, Splits, run_tandem, run_trl
from benchmarks.workloads import MODEL, WORKLOADS, gsm8k_rows
from rollout.model_files import model_folder
from trainer.cli import run

MODEL_PASSES = ("gen", "old_log_prob", "ref", "update_actor")
# On a CPU these are the fastest that were found. On a GPU each is tried.
TOKEN_BUDGETS = {"cpu": [1536], "cuda": [4096, 16384]}
TOKEN_BUDGETS_ON_LONG_PROMPTS = {"cpu": [2048], "cuda": [4096, 16384]}
TRL_MICRO_BATCHES = {"cpu": [4], "cuda": [8, 16, 32]}
TRL_MICRO_BATCHES_ON_LONG_PROMPTS = {"cpu": [1], "cuda": [8, 16]}


def fastest(
    side: Callable[[str, Splits, int, int], Run], name: str, splits: Splits, sizes: list[int], steps: int
) -> Run:
    runs = []
    for size in sizes:
        runs.append(found := side(name, splits, size, steps))
        seconds = ", ".join(f"{step['timing_s/step']:.1f}" for step in found.steps if "timing_s/step" in step)
        print(f"{name}: {side.__name__.removeprefix('run_')} with micro-batches of {size}: {seconds} s", flush=True)
    return min(runs, key=lambda found: found.typical("timing_s/step"))


def report(name: str, tandem: Run, trl: Run, machine_flops: float) -> None:
    for side, found in (("Tandem", tandem), ("TRL", trl)):
        step, generation, sync = (found.typical(f"timing_s/{phase}") for phase in ("step", "gen", "update_weights"))
        print(
            f"{name}: {side} takes {step:.1f} s a step (generation {generation:.1f}, weight sync {sync:.1f}, "
            f"passes and the rest {step - generation - sync:.1f}) for {found.typical('response_length/mean'):.0f} "
            f"tokens a response, and peaks at {found.peak_gib:.1f} GiB of host memory"
            + f" and {found.typical('perf/max_memory_reserved_gb'):.1f} GiB on the GPU"
            * (DEVICE == "cuda")
        )
    step, phases = (
        tandem.typical("timing_s/step"),
        {phase: tandem.typical(f"timing_s/{phase}") for phase in MODEL_PASSES},
    )
    inside = tandem.typical("timing_s/engine_and_models") - tandem.typical("timing_s/packing")
    useful = 1e12 * tandem.typical("perf/tflop/actor") / phases["update_actor"]
    print(
        f"{name}: Tandem is {trl.typical('timing_s/step') / step:.2f} times as fast. Its phases: "
        f"{', '.join(f'{phase} {seconds:.1f} s' for phase, seconds in phases.items())}, and "
        f"{1 - inside / step:.1%} outside the engine and the models. "
        f"Its update does {useful / 1e9:.0f} useful GFLOP/s, "
        f"{useful / machine_flops:.0%} of the machine's {machine_flops / 1e9:.0f}.\n",
        flush=True,
    )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=[*WORKLOADS, "sft"], default=[*WORKLOADS, "sft"])
    parser.add_argument("--gsm8k", type=Path, help="a folder with GSM8K's train.jsonl, instead of the hub")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--token-budgets", type=int, nargs="+", help="Tandem's micro-batch sizes to try")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", help="TRL's micro-batch sizes to try")
    options = parser.parse_args(arguments)
    model_folder(MODEL, "The model")
    machine_flops = matmul_flops()
    print(f"The machine multiplies {machine_flops / 1e9:.0f} GFLOP/s in {PRECISION} on {DEVICE}.")
    if "sft" in options.workloads:
        sft.compare(options.gsm8k, options.steps)
    if names := [name for name in options.workloads if name != "sft"]:
        compare_grpo(names, options, machine_flops)


def compare_grpo(names: list[str], options: argparse.Namespace, machine_flops: float) -> None:
    one_row = gsm8k_rows(WORKLOADS["dense"], 1, options.gsm8k)[:1]
    one_token = ["data.train_batch_size=1", "data.max_response_length=1"]
    start = run_tandem("dense", {"train": one_row, "test": one_row}, 1024, 1, 1, 0, *one_token)
    print(f"Tandem takes {start.first_line_s:.1f} s from the command until its first token is scored.\n", flush=True)
    for name in names:
        splits = {"train": gsm8k_rows(WORKLOADS[name], options.steps, options.gsm8k)}
        is_long = WORKLOADS[name].worked_examples > 0
        budgets = (TOKEN_BUDGETS_ON_LONG_PROMPTS if is_long else TOKEN_BUDGETS)[DEVICE]
        sizes = (TRL_MICRO_BATCHES_ON_LONG_PROMPTS if is_long else TRL_MICRO_BATCHES)[DEVICE]
        tandem = fastest(run_tandem, name, splits, options.token_budgets or budgets, options.steps)
        trl = fastest(run_trl, name, splits, options.trl_micro_batches or sizes, options.steps)
        machine_flops = max(machine_flops, matmul_flops())
        report(name, tandem, trl, machine_flops)


if __name__ == "__main__":
    run(main)
