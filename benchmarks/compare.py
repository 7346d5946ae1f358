"""Time Tandem and TRL on the same work, in turns."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import sft
from benchmarks.machine_limit import DEVICE, PRECISION, matmul_flops, memory_bandwidth
from benchmarks.phase_table import phase_table
from benchmarks.sides import Run, run_tandem, run_trl
from benchmarks.workloads import MODEL, WORKLOADS, gsm8k_rows
from rollout.models.files import model_folder
from trainer.cli import run

MODEL_PASSES = ("gen", "old_log_prob", "ref", "update_actor")
# On a CPU these are the fastest that were found. On a GPU each is tried.
TRL_MICRO_BATCHES = {"cpu": [4], "cuda": [8, 16, 32]}
TRL_MICRO_BATCHES_ON_LONG_PROMPTS = {"cpu": [1], "cuda": [8, 16]}


def in_turns(sides: dict[str, Callable[[int], Run]], rounds: int) -> dict[str, Run]:
    """Of each side, the run with the median step.

    They take turns, since a shared machine's speed drifts.

    Each round has its own seed, because the samples decide how many groups have signal.
    """
    runs: dict[str, list[Run]] = {name: [] for name in sides}
    for seed in range(1, rounds + 1):
        for name, side in sides.items():
            runs[name].append(found := side(seed))
            each = ", ".join(f"{step['timing_s/step']:.1f}" for step in found.steady_steps)
            print(
                f"{name}: {found.step_seconds:.1f} s a step ({each}), and {found.peak_gib:.1f} GiB",
                flush=True,
            )
    return {
        name: sorted(own, key=lambda one: one.step_seconds)[len(own) // 2]
        for name, own in runs.items()
    }


def report(name: str, tandem: Run, trl: Run, machine_flops: float) -> None:
    for side, found in (("Tandem", tandem), ("TRL", trl)):
        step, generation, sync = (
            found.typical(f"timing_s/{phase}") for phase in ("step", "gen", "update_weights")
        )
        print(
            f"{name}: {side} takes {step:.1f} s a step (generation {generation:.1f}, weight sync "
            f"{sync:.1f}, passes and the rest {step - generation - sync:.1f}) for "
            f"{found.typical('response_length/mean'):.0f} tokens a response, and peaks at "
            f"{found.peak_gib:.1f} GiB of host memory"
            + f" and {found.typical('perf/max_memory_reserved_gb'):.1f} GiB on the GPU"
            * (DEVICE == "cuda")
        )
    step = tandem.typical("timing_s/step")
    phases = {phase: tandem.typical(f"timing_s/{phase}") for phase in MODEL_PASSES}
    inside = tandem.typical("timing_s/engine_and_models") - tandem.typical("timing_s/packing")
    useful = 1e12 * tandem.typical("perf/tflop/actor") / phases["update_actor"]
    print(
        f"{name}: Tandem is {trl.typical('timing_s/step') / step:.2f} times as fast. Its phases: "
        f"{', '.join(f'{phase} {seconds:.1f} s' for phase, seconds in phases.items())}, and "
        f"{1 - inside / step:.1%} outside the engine and the models. "
        f"Its update does {useful / 1e9:.0f} useful GFLOP/s, "
        f"{useful / machine_flops:.0%} of the machine's {machine_flops / 1e9:.0f}."
    )
    print(phase_table(tandem, trl, machine_flops, memory_bandwidth()), end="\n\n", flush=True)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="*", choices=[*WORKLOADS, "sft"], default=[*WORKLOADS, "sft"]
    )
    parser.add_argument(
        "--gsm8k", type=Path, help="a folder with GSM8K's train.jsonl, instead of the hub"
    )
    parser.add_argument(
        "--steps", type=int, default=2, help="of a run; the first counts only if it is alone"
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument(
        "--token-budgets",
        type=int,
        nargs="+",
        default=[None],
        help="to try instead of Tandem's default",
    )
    parser.add_argument(
        "--trl-micro-batches", type=int, nargs="+", help="TRL's micro-batch sizes to try"
    )
    options = parser.parse_args(arguments)
    model_folder(MODEL, "The model")
    machine_flops = matmul_flops()
    print(f"The machine multiplies {machine_flops / 1e9:.0f} GFLOP/s in {PRECISION} on {DEVICE}.")
    if "sft" in options.workloads:
        sft.compare(options.gsm8k, options.steps)
    if names := [name for name in options.workloads if name != "sft"]:
        compare_grpo(names, options, machine_flops)


def compare_grpo(names: list[str], options: argparse.Namespace, machine_flops: float) -> None:
    for name in names:
        splits = {"train": gsm8k_rows(WORKLOADS[name], options.steps, options.gsm8k)}
        is_long = WORKLOADS[name].worked_examples > 0
        sizes = (
            options.trl_micro_batches
            or (TRL_MICRO_BATCHES_ON_LONG_PROMPTS if is_long else TRL_MICRO_BATCHES)[DEVICE]
        )
        ours: dict[str, Callable[[int], Run]] = {
            f"{name}: Tandem, token budget {budget or 'by default'}": partial(
                run_tandem, name, splits, budget, options.steps
            )
            for budget in options.token_budgets
        }
        theirs = {
            f"{name}: TRL, micro-batches of {size}": partial(
                run_trl, name, splits, size, options.steps
            )
            for size in sizes
        }
        medians = in_turns(ours | theirs, options.rounds)
        tandem, trl = (
            min((medians[key] for key in side), key=lambda one: one.step_seconds)
            for side in (ours, theirs)
        )
        machine_flops = max(machine_flops, matmul_flops())
        report(name, tandem, trl, machine_flops)


if __name__ == "__main__":
    run(main)
