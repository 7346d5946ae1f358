"""Time DPO and reward models on Tandem and on TRL, in turns, on the same pairs."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from benchmarks.machine_limit import DEVICE, PRECISION
from benchmarks.sides import PEER_ENVIRONMENT, Run, Splits, run_command
from benchmarks.workloads import MODEL, PAIRS_PER_STEP, PREFERENCE_RATE
from trainer.cli import run
from trainer.data.published import DATA_SETS

LONGEST_REPLY = 80
PROMPT_TO_REPLY = 3
# On a CPU these are the fastest that were found. On a GPU each is tried.
TRL_MICRO_BATCHES = {"cpu": [1], "cuda": [2, 4, 8]}


def pairs(source: Path | None, count: int) -> list[dict[str, Any]]:
    """Prefer a GSM8K question's own solution to the next one's, after the end of other problems.

    Each prompt is three times as long as the mean of its two replies.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    problems = [row["extra_info"] for row in DATA_SETS["gsm8k"].build(source)["train"]]
    short = [one for one in problems if len(tokenizer.encode(one["answer"])) <= LONGEST_REPLY]
    rows = []
    for number in range(count):
        own, other = short[2 * number : 2 * number + 2]
        examples = problems[-4 * number - 5 : -4 * number - 1]
        text = "".join(f"{one['question']}\n{one['answer']}\n\n" for one in examples)
        sides = {"chosen": f"\n{own['answer']}", "rejected": f"\n{other['answer']}"}
        # The end of sequence counts as one more token of each reply.
        reply = statistics.mean(len(tokenizer.encode(side)) + 1 for side in sides.values())
        prompt = tokenizer.encode(text + own["question"])[-round(PROMPT_TO_REPLY * reply) :]
        rows.append({"prompt": tokenizer.decode(prompt), **sides})
    return rows


def run_tandem(method: str, splits: Splits, overrides: list[str]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        line = [
            f"model.path={MODEL}",
            f"data.train_files={folder}/train.parquet",
            f"data.train_batch_size={PAIRS_PER_STEP}",
            "data.shuffle=false",
            f"optim.lr={PREFERENCE_RATE}",
            f"trainer={{device:{DEVICE},precision:{PRECISION},n_gpus_per_node:1,save_freq:0}}",
            f"trainer.default_local_dir={folder}",
            f"trainer.plugins='{Path(__file__).with_name('stopwatch.py')}'",
        ]
        return run_command([f"trainer.main_{method}", *line, *overrides], Path(folder), splits, {})


def run_trl(method: str, splits: Splits, micro_batch: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        line = ["benchmarks.trl_preferences", method, folder, f"--micro-batch={micro_batch}"]
        return run_command(line, Path(folder), splits, PEER_ENVIRONMENT)


def seconds(found: Run) -> float:
    """Return the mean step after the first, with a step's share of the reference's pass."""
    reference = sum(step.get("timing_s/reference", 0) for step in found.steps) / len(found.steps)
    return statistics.mean(step["timing_s/step"] for step in found.steady_steps) + reference


def medians(sides: dict[str, Callable[[], Run]], rounds: int) -> dict[str, Run]:
    """Return each side's median run. They take turns, since a shared machine's speed drifts."""
    runs: dict[str, list[Run]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            runs[name].append(found := side())
            losses = ", ".join(f"{step['train/loss']:.4f}" for step in found.steps)
            print(
                f"{name}: {seconds(found):.2f} s a step, {found.peak_gib:.2f} GiB of host memory, "
                f"losses {losses}",
                flush=True,
            )
    return {name: sorted(own, key=seconds)[rounds // 2] for name, own in runs.items()}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for Tandem")
    parser.add_argument("--methods", nargs="+", choices=["dpo", "rm"], default=["dpo", "rm"])
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl, instead of the hub")
    parser.add_argument("--steps", type=int, default=2, help="of a run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument(
        "--trl-micro-batches", type=int, nargs="+", default=TRL_MICRO_BATCHES[DEVICE]
    )
    options = parser.parse_args(arguments)
    splits = {"train": pairs(options.gsm8k, options.steps * PAIRS_PER_STEP)}
    for method in options.methods:
        ours = f"{method}: Tandem"
        sides: dict[str, Callable[[], Run]] = {
            ours: partial(run_tandem, method, splits, options.overrides)
        }
        for size in options.trl_micro_batches:
            name = f"{method}: TRL, micro-batches of {size}"
            sides[name] = partial(run_trl, method, splits, size)
        found = medians(sides, options.rounds)
        tandem = found.pop(ours)
        trl = min(found.values(), key=seconds)
        print(
            f"{ours} is {seconds(trl) / seconds(tandem):.2f} times as fast, in "
            f"{tandem.peak_gib / trl.peak_gib:.0%} of the memory, in {PRECISION} on {DEVICE}."
        )


if __name__ == "__main__":
    run(main)
