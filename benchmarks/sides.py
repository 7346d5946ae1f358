"""Run one workload on Tandem or on TRL, as a command of its own, with the same surroundings."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.machine_limit import DEVICE, PRECISION
from benchmarks.peak_memory import watch_memory
from config.schema import ACTOR, MODEL, ROLLOUT

Splits = dict[str, list[dict[str, Any]]]
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
}
# The peer's allocator keeps freed memory, as Tandem's CPU workers arrange for themselves.
PEER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_TOP_PAD_": str(2**28),
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB, as much as Tandem gives vLLM.
}


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, float]]
    """The metrics of each logged step."""
    peak_gib: float

    @property
    def step_seconds(self) -> float:
        return self.typical("timing_s/step")

    @property
    def steady_steps(self) -> list[dict[str, float]]:
        """The steps after the first, or the first if there is no other."""
        trained = [step for step in self.steps if "timing_s/step" in step]
        return trained[1:] or trained

    @property
    def median_step(self) -> dict[str, float]:
        by_time = sorted(self.steady_steps, key=lambda step: step["timing_s/step"])
        return by_time[len(by_time) // 2]

    def typical(self, metric: str) -> float:
        return statistics.median(step.get(metric, 0) for step in self.steady_steps)


def tandem_overrides(name: str, folder: Path) -> list[str]:
    workload = workloads.ALL_WORKLOADS[name]
    return [
        "algorithm.adv_estimator=grpo",
        f"data.train_files={folder}/train.parquet",
        f"data.train_batch_size={workloads.PROMPTS_PER_STEP}",
        f"data.max_prompt_length={2048 - workload.new_tokens}",
        f"data.max_response_length={workload.new_tokens}",
        "data.shuffle=false",
        f"custom_reward_function.path='{workloads.__file__}'",
        f"{MODEL}.path={workloads.MODEL}",
        f"{ACTOR}.optim.lr={workload.learning_rate}",
        *(
            [f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef={workload.kl_coef}"]
            if workload.kl_coef
            else []
        ),
        f"{ROLLOUT}.name=vllm",
        f"{ROLLOUT}.n={workloads.SAMPLES_PER_PROMPT}",
        f"trainer.device={DEVICE}",
        f"trainer.precision={PRECISION}",
        "trainer.n_gpus_per_node=1",
        "trainer.save_freq=0",
        f"trainer.default_local_dir={folder}",
    ]


def run_tandem(
    name: str,
    splits: Splits,
    size: int | None,
    steps: int,
    seed: int = 1,
    test_freq: int = 0,
    more: Sequence[str] = (),
) -> Run:
    """`size` is the token budget of a micro-batch, or None for the default."""
    with tempfile.TemporaryDirectory() as folder:
        options = [
            f"{ACTOR}.ppo_max_token_len_per_gpu={size or 'null'}",
            f"trainer.total_training_steps={steps}",
        ]
        options += [
            f"trainer.seed={seed}",
            f"trainer.plugins='{Path(__file__).with_name('stopwatch.py')}'",
        ]
        if "test" in splits:
            options += [f"data.val_files={folder}/test.parquet", f"trainer.test_freq={test_freq}"]
        return run_command(
            ["trainer.main_ppo", *tandem_overrides(name, Path(folder)), *options, *more],
            Path(folder),
            splits,
            {},
        )


def run_trl(
    name: str, splits: Splits, size: int, steps: int, seed: int = 1, test_freq: int = 0
) -> Run:
    """`size` is the sequences of a micro-batch."""
    with tempfile.TemporaryDirectory() as folder:
        options = [
            f"--micro-batch={size}",
            f"--steps={steps}",
            f"--seed={seed}",
            f"--test-freq={test_freq}",
        ]
        return run_command(
            ["benchmarks.trl_grpo", name, folder, *options], Path(folder), splits, PEER_ENVIRONMENT
        )


def run_command(
    arguments: list[str], folder: Path, splits: Splits, environment: dict[str, str]
) -> Run:
    for split, rows in splits.items():
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")
    with (folder / "stderr").open("w") as stderr:
        command = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            env=os.environ | ENVIRONMENT | environment,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            text=True,
        )
    memory = watch_memory(command, every_s=3)  # A sample takes time from the command.
    if command.wait():
        sys.exit(f"{arguments[0]} failed:\n{(folder / 'stderr').read_text()[-3000:]}")
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return Run([json.loads(line)["data"] for line in lines], max(memory))
