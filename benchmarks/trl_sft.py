"""The peer: TRL's SFT trainer. `benchmarks.sft` runs it, and reads metrics in Tandem's form."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.machine_limit import DEVICE, PRECISION
from benchmarks.trl_head import scoring_only_trained_tokens
from benchmarks.workloads import MODEL, SFT_EXAMPLES_PER_STEP, SFT_RATE


class Recorder(TrainerCallback):
    def __init__(self, file: Path) -> None:
        self._file, self._start = file, time.perf_counter()

    def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, float], **___: Any) -> None:
        if "loss" in logs:  # Reading it has waited for the device.
            data = {
                "timing_s/step": time.perf_counter() - self._start,
                "train/loss": float(logs["loss"]),
            }
            with self._file.open("a") as lines:
                print(json.dumps({"step": state.global_step, "data": data}), file=lines)
            self._start = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--padding-free", action="store_true")
    options = parser.parse_args()
    config = SFTConfig(
        output_dir=str(options.folder),
        use_cpu=DEVICE == "cpu",
        bf16=PRECISION == "bf16",
        model_init_kwargs={"dtype": torch.float32},
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=SFT_EXAMPLES_PER_STEP // options.micro_batch,
        padding_free=options.padding_free,
        max_length=None,
        learning_rate=SFT_RATE,
        weight_decay=0.01,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
    )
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
