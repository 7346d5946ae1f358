"""Time and memory to make GSM8K-sized rows ready: `python -m benchmarks.data_loading`."""

import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from config.load import load_config
from rollout.models.files import model_folder
from rollout.tokenizer import Tokenizer
from trainer.data.examples import verl_row
from trainer.data.splits import load_splits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (250_000, 1_000_000)
BLOCK = 50_000


def write(file: Path, count: int) -> None:
    blocks = (
        [
            verl_row("openai/gsm8k", f"A shop sells {n} apples a day. " * 9, str(n), index=n, answer=f"So {n}. " * 25)
            for n in range(start, start + BLOCK)
        ]
        for start in range(0, count, BLOCK)
    )
    if file.suffix == ".parquet":
        pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, blocks)), file)
    elif file.suffix == ".csv":
        with file.open("w", newline="") as table:
            writer = csv.writer(table)
            writer.writerow(["data_source", "prompt", "truth", "index", "answer"])
            for row in (row for rows in blocks for row in rows):
                cells = row["prompt"][0]["content"], row["reward_model"]["ground_truth"], *row["extra_info"].values()
                writer.writerow([row["data_source"], *cells])
    else:
        with file.open("w") as lines:
            lines.writelines(json.dumps(row) + "\n" for rows in blocks for row in rows)


def measure(file: str) -> None:
    start = time.perf_counter()
    answer_key = ["data.answer_key=truth"] if file.endswith(".csv") else []
    config = load_config([f"data.train_files={file}", *answer_key, f"actor_rollout_ref.model.path={MODEL}"])
    training, _ = load_splits(config, Tokenizer(model_folder(MODEL, "model", weights=False), config.model))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{Path(file).suffix}, {len(training):,} rows: {time.perf_counter() - start:.1f} s, {peak:.2f} GiB", flush=True
    )


def main() -> None:
    """Each stage has a process of its own, since a child inherits its parent's peak."""
    for suffix in (".parquet", ".jsonl", ".csv"):
        for count in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                for stage in ([str(count)], []):
                    subprocess.run([sys.executable, "-m", __spec__.name, f"{folder}/rows{suffix}", *stage], check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [file, count]:
            write(Path(file), int(count))
        case [file]:
            measure(file)
        case _:
            main()
