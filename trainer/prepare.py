"""Build a data set as Parquet in verl's schema: `python -m trainer.prepare NAME --out FOLDER`."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from config.errors import UserError
from trainer.cli import run

Row = dict[str, Any]


def row(data_source: str, prompt: str, ground_truth: Any, **extra_info: Any) -> Row:
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": prompt}],
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info,
    }


def gsm8k(source: Path | None) -> dict[str, list[Row]]:
    splits = {}
    for split in ("train", "test"):
        if source is None or not (file := source / f"{split}.jsonl").is_file():
            raise UserError(f"--source must name a folder that holds {split}.jsonl.")
        splits[split] = [
            row(
                "openai/gsm8k",
                f'{problem["question"]} Reason step by step, then write "####" and the final number.',
                problem["answer"].rpartition("####")[2].strip().replace(",", ""),
                split=split,
                index=index,
                **problem,
            )
            for index, problem in enumerate(map(json.loads, file.read_text().splitlines()))
        ]
    return splits


def arithmetic(source: Path | None) -> dict[str, list[Row]]:
    problems = [(f"{a} + {b}", a + b) for a in range(50) for b in range(50)]
    problems += [(f"{a} - {b}", a - b) for a in range(50) for b in range(a + 1)]
    random.Random(0).shuffle(problems)
    rows = [row("arithmetic", f"What is {text}?", str(answer), index=i) for i, (text, answer) in enumerate(problems)]
    return {"train": rows[200:], "test": rows[:200]}


def main(arguments: list[str]) -> None:
    builders = {"gsm8k": gsm8k, "arithmetic": arithmetic}
    parser = argparse.ArgumentParser(prog="python -m trainer.prepare", description="Build a data set.")
    parser.add_argument("name", choices=builders)
    parser.add_argument("--source", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    for split, rows in builders[options.name](options.source).items():
        pq.write_table(pa.Table.from_pylist(rows), options.out / f"{split}.parquet")
        print(f"{options.out / f'{split}.parquet'}: {len(rows)} rows")


if __name__ == "__main__":
    run(main)
