"""Time and memory to make GSM8K-sized rows ready.

Usage: `python -m benchmarks.data_loading [KEY=VALUE ...]`.

It times all that a launch does with its data before the workers start, as the median of three runs.
"""

import argparse
import csv
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import MODEL
from config.load import load_config
from trainer.checks.inputs import load_inputs
from trainer.curriculum.stack import build_curriculum
from trainer.data.examples import verl_row
from trainer.data.mixed_rows import mixed_splits
from trainer.memory.workload import Workload
from trainer.run.digests import input_digests
from trainer.storage.snapshot import Snapshot

FORMATS = ("parquet", "csv")
ROWS = 1_000_000
RUNS = 3
BLOCK = 50_000


def write(file: Path) -> None:
    blocks = (
        [
            verl_row(
                "openai/gsm8k",
                f"A shop sells {n} apples a day. " * 9,
                str(n),
                index=n,
                answer=f"So {n}. " * 25,
            )
            for n in range(start, min(start + BLOCK, ROWS))
        ]
        for start in range(0, ROWS, BLOCK)
    )
    if file.suffix == ".parquet":
        pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, blocks)), file)
    else:
        with file.open("w", newline="") as table:
            writer = csv.writer(table)
            writer.writerow(["data_source", "prompt", "truth", "index", "answer"])
            for row in (row for rows in blocks for row in rows):
                cells = (
                    row["prompt"][0]["content"],
                    row["reward_model"]["ground_truth"],
                    *row["extra_info"].values(),
                )
                writer.writerow([row["data_source"], *cells])


def measure(file: Path, overrides: list[str]) -> tuple[float, float, float]:
    """Return the seconds, CPU seconds and peak GiB, from the settings to the first batch."""
    start, cpu_start = time.perf_counter(), time.process_time()
    answer_key = ["data.answer_key=truth"] if file.suffix == ".csv" else []
    config = load_config(
        [
            f"data.train_files={file}",
            *answer_key,
            f"actor_rollout_ref.model.path={MODEL}",
            *overrides,
        ]
    )
    inputs = load_inputs(config)
    assert inputs.splits, [*inputs.model_failures, *inputs.data_failures]
    training, _ = inputs.splits[""]
    input_digests(config, *mixed_splits(inputs.splits))
    curriculum = build_curriculum(config, training, Snapshot())
    Workload(training.mean_length)
    draws = curriculum.draw(config.data.train_batch_size, step=1)
    training.encode([training[draw.row] for draw in draws])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return time.perf_counter() - start, time.process_time() - cpu_start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=FORMATS, help="only this one")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    # Each stage has a process of its own, so that it has its own peak of memory.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for suffix in [options.format] if options.format else FORMATS:
            with tempfile.TemporaryDirectory() as folder:
                processes.apply(write, (file := Path(folder, f"rows.{suffix}"),))
                runs = [processes.apply(measure, (file, options.overrides)) for _ in range(RUNS)]
            seconds, cpu_seconds, peak = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{suffix}, {ROWS:,} rows: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, "
                f"{peak:.2f} GiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
