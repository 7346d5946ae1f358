"""The peer: TRL's DPO and reward trainers. `benchmarks.preferences` runs them."""

import argparse
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from benchmarks.phase_timer import timed
from benchmarks.trl_head import scoring_only_trained_tokens
from benchmarks.trl_steps import Recorder, shared_settings
from benchmarks.workloads import MODEL, PAIRS_PER_STEP, PREFERENCE_RATE

# With the log-probs computed first, TRL too holds no second model.
METHODS: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "dpo": (DPOTrainer, DPOConfig, {"precompute_ref_log_probs": True}),
    "rm": (RewardTrainer, RewardConfig, {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--micro-batch", type=int, required=True)
    options = parser.parse_args()
    trainer, config, own = METHODS[options.method]
    shared = shared_settings(options.folder, PAIRS_PER_STEP, options.micro_batch, PREFERENCE_RATE)
    dataset = Dataset.from_list(pq.read_table(options.folder / "train.parquet").to_pylist())
    timed(DPOTrainer, "_precompute_ref_logps", "reference")
    recorder = Recorder(options.folder / "metrics.jsonl")
    settings = config(**shared, **own)
    with scoring_only_trained_tokens():
        trainer(MODEL, args=settings, train_dataset=dataset, callbacks=[recorder]).train()


if __name__ == "__main__":
    main()
