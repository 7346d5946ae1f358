"""What TRL's trainers on given rows share: Tandem's optimizer settings, and its form of metrics."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks.machine_limit import DEVICE, PRECISION
from benchmarks.phase_timer import phases


class Recorder(TrainerCallback):
    def __init__(self, file: Path) -> None:
        self._file, self._start = file, time.perf_counter()

    def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, float], **___: Any) -> None:
        if "loss" in logs:  # Reading it has waited for the device.
            data = {
                "timing_s/step": time.perf_counter() - self._start,
                "train/loss": float(logs["loss"]),
                **phases,
            }
            phases.clear()
            with self._file.open("a") as lines:
                print(json.dumps({"step": state.global_step, "data": data}), file=lines)
            self._start = time.perf_counter()


def shared_settings(folder: Path, batch_size: int, micro_batch: int, rate: float) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "use_cpu": DEVICE == "cpu",
        "bf16": PRECISION == "bf16",
        "model_init_kwargs": {"dtype": torch.float32},
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 1,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch_size // micro_batch,
        "max_length": None,
        "learning_rate": rate,
        "weight_decay": 0.01,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
    }
