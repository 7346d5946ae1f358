"""Time SFT on GSM8K's solutions, on Tandem and on TRL, one after the other."""

import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.machine_limit import DEVICE, PRECISION
from benchmarks.sides import PEER_ENVIRONMENT, Run, Splits, run_command
from benchmarks.workloads import MODEL, SFT_EXAMPLES_PER_STEP, SFT_RATE
from trainer.data.published import DATA_SETS

TOKEN_BUDGETS = {"cpu": [1024, 2048], "cuda": [4096, 16384]}
# TRL's packing needs flash-attn to keep examples apart, and changes which examples a step has.
TRL_SETTINGS = {
    "cpu": [
        "--micro-batch=1",
        "--micro-batch=2",
        "--micro-batch=4",
        "--micro-batch=2 --padding-free",
    ],
    "cuda": ["--micro-batch=8", "--micro-batch=32", "--micro-batch=32 --padding-free"],
}


def run_tandem(splits: Splits, budget: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        line = [
            f"data.train_files={folder}/train.parquet",
            f"data.train_batch_size={SFT_EXAMPLES_PER_STEP}",
            f"data.max_token_len_per_gpu={budget}",
            "data.shuffle=false",
            f"optim.lr={SFT_RATE}",
            f"model.path={MODEL}",
            "model.enable_gradient_checkpointing=false",
            f"trainer={{device:{DEVICE},precision:{PRECISION},n_gpus_per_node:1,total_epochs:1,save_freq:0}}",
            f"trainer.default_local_dir={folder}",
            f"trainer.plugins='{Path(__file__).with_name('stopwatch.py')}'",
        ]
        return run_command(["trainer.main_sft", *line], Path(folder), splits, {})


def run_trl(splits: Splits, settings: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        return run_command(
            ["benchmarks.trl_sft", folder, *settings.split()],
            Path(folder),
            splits,
            PEER_ENVIRONMENT,
        )


def fastest(sides: dict[str, Callable[[], Run]]) -> float:
    """The mean seconds of the steps after the first.

    All sides see the same examples in each step.
    """
    means = []
    for name, side in sides.items():
        found = side()
        means.append(statistics.mean(step["timing_s/step"] for step in found.steps[1:]))
        losses = ", ".join(f"{step['train/loss']:.3f}" for step in found.steps)
        print(
            f"sft: {name}: {means[-1]:.2f} s a step, {found.peak_gib:.1f} GiB of host memory, "
            f"losses {losses}",
            flush=True,
        )
    return min(means)


def compare(source: Path | None, steps: int) -> None:
    problems = DATA_SETS["gsm8k"].build(source)["train"][: max(steps, 2) * SFT_EXAMPLES_PER_STEP]
    splits = {"train": [problem["extra_info"] for problem in problems]}
    tandem = fastest(
        {
            f"Tandem, {size} tokens": functools.partial(run_tandem, splits, size)
            for size in TOKEN_BUDGETS[DEVICE]
        }
    )
    trl = fastest(
        {
            f"TRL, {flags}": functools.partial(run_trl, splits, flags)
            for flags in TRL_SETTINGS[DEVICE]
        }
    )
    print(f"sft: Tandem is {trl / tandem:.2f} times as fast, in {PRECISION} on {DEVICE}.")
