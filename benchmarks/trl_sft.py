"""The peer: TRL's SFT trainer. `benchmarks.sft` runs it, and reads metrics in Tandem's form."""

import argparse
from pathlib import Path

import pyarrow.parquet as pq
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from benchmarks.trl_head import scoring_only_trained_tokens
from benchmarks.trl_steps import Recorder, shared_settings
from benchmarks.workloads import MODEL, SFT_EXAMPLES_PER_STEP, SFT_RATE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--padding-free", action="store_true")
    options = parser.parse_args()
    shared = shared_settings(options.folder, SFT_EXAMPLES_PER_STEP, options.micro_batch, SFT_RATE)
    config = SFTConfig(**shared, padding_free=options.padding_free)
    pairs = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in pq.read_table(options.folder / "train.parquet").to_pylist()
    ]
    recorder = Recorder(options.folder / "metrics.jsonl")
    with scoring_only_trained_tokens():
        dataset = Dataset.from_list(pairs)
        SFTTrainer(MODEL, config, train_dataset=dataset, callbacks=[recorder]).train()


if __name__ == "__main__":
    main()
