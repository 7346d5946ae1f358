"""The peer: TRL's GRPO trainer with colocated vLLM.

`benchmarks.sides` runs it, and reads metrics in Tandem's form.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow.parquet as pq
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation
from vllm import LLM, SamplingParams

from benchmarks.machine_limit import DEVICE, PRECISION
from benchmarks.phase_timer import phases, time_prefill_and_decode, timed
from benchmarks.trl_head import scoring_only_trained_tokens
from benchmarks.workloads import (
    ACCURACY,
    ALL_WORKLOADS,
    MODEL,
    PROMPTS_PER_STEP,
    SAMPLES_PER_PROMPT,
    compute_score,
)
from rollout.engines.vllm.arguments import CPU_BLOCK_TOKENS

# TRL has no setting for these. Its vLLM would compute in the checkpoint's bf16, even on a CPU that
# must emulate it.
ENGINE_ARGUMENTS: dict[str, Any] = {"dtype": "bfloat16" if PRECISION == "bf16" else "float32"}
ENGINE_ARGUMENTS |= {"block_size": CPU_BLOCK_TOKENS} if DEVICE == "cpu" else {}


def reward(
    completions: list[Any], data_source: list[str], reward_model: list[Any], **_: Any
) -> list[float]:
    return [
        compute_score(source, completion[0]["content"], model["ground_truth"])
        for completion, source, model in zip(completions, data_source, reward_model, strict=True)
    ]


def mend_sync_on_cpu(trainer: Any) -> None:
    """Use vLLM's own reload, since TRL's fails on the CPU back end, which repacks weights."""
    engine = trainer.vllm_generation.llm

    def sync() -> None:
        dtype = engine.llm_engine.model_config.dtype
        weights = (
            (name, parameter.detach().to(dtype))
            for name, parameter in trainer.model.named_parameters()
        )
        engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        engine.apply_model(
            lambda model: model.lm_head.quant_method.process_weights_after_loading(model.lm_head)
        )
        engine.reset_prefix_cache()

    trainer.vllm_generation.sync_weights = sync


class Recorder(TrainerCallback):
    def __init__(self, trainer: Any, options: argparse.Namespace) -> None:
        self._trainer, self._options = trainer, options
        generation = trainer.vllm_generation
        self._sync = generation.sync_weights
        timed(generation, "sync_weights", "update_weights")
        timed(generation, "generate", "gen")
        time_prefill_and_decode()
        timed(trainer, "compute_loss", "forward")
        timed(torch.Tensor, "backward", "backward")
        timed(trainer.accelerator, "clip_grad_norm_", "optimizer")

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        timed(self._trainer.optimizer, "step", "optimizer")
        self._write(0)

    def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, float], **___: Any) -> None:
        if "reward" in logs:
            if DEVICE == "cuda":
                torch.cuda.synchronize()
                phases["perf/max_memory_reserved_gb"] = torch.cuda.max_memory_reserved() / 2**30
            phases["timing_s/step"] = time.perf_counter() - self._start
            phases["response_length/mean"] = logs["completions/mean_length"]
            self._write(state.global_step)

    def _write(self, step: int) -> None:
        if self._options.test_freq and step % self._options.test_freq == 0:
            phases[ACCURACY] = self._accuracy()
        with (self._options.folder / "metrics.jsonl").open("a") as lines:
            print(json.dumps({"step": step, "data": phases}), file=lines)
        phases.clear()
        self._start = time.perf_counter()

    def _accuracy(self) -> float:
        rows = pq.read_table(self._options.folder / "test.parquet").to_pylist()
        greedy = SamplingParams(temperature=0, max_tokens=self._trainer.args.max_completion_length)
        self._sync()
        replies = self._trainer.vllm_generation.llm.chat(
            [row["prompt"] for row in rows], greedy, use_tqdm=False
        )
        truths = [row["reward_model"]["ground_truth"] for row in rows]
        pairs = zip(replies, truths, strict=True)
        scores = (compute_score("accuracy", reply.outputs[0].text, truth) for reply, truth in pairs)
        return sum(scores) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=ALL_WORKLOADS)
    parser.add_argument("folder", type=Path)
    for name in ("micro-batch", "steps", "seed", "test-freq"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    workload = ALL_WORKLOADS[options.workload]
    config = GRPOConfig(
        output_dir=str(options.folder),
        use_cpu=DEVICE == "cpu",
        bf16=PRECISION == "bf16",
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        max_steps=options.steps,
        seed=options.seed,
        shuffle_dataset=False,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=PROMPTS_PER_STEP * SAMPLES_PER_PROMPT // options.micro_batch,
        num_generations=SAMPLES_PER_PROMPT,
        max_completion_length=workload.new_tokens,
        temperature=1.0,
        beta=workload.kl_coef,
        learning_rate=workload.learning_rate,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=2048,
        vllm_importance_sampling_correction=False,
    )
    rows = pq.read_table(options.folder / "train.parquet").to_pylist()
    with patch.object(vllm_generation, "LLM", partial(LLM, **ENGINE_ARGUMENTS)):
        trainer = GRPOTrainer(MODEL, reward, config, Dataset.from_list(rows))
    if DEVICE == "cpu":
        mend_sync_on_cpu(trainer)
    trainer.add_callback(Recorder(trainer, options))
    with scoring_only_trained_tokens():
        trainer.train()


if __name__ == "__main__":
    main()
