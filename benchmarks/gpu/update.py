"""The gradient, memory and speed of an update at a real size, beside stock transformers'."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.driver import Driver, started
from benchmarks.gpu import machine
from benchmarks.gpu.stock import StockUpdate
from benchmarks.random_model import random_batch
from benchmarks.shapes import SHAPES
from config.load import load_config
from config.schema import ACTOR, MODEL, ROLLOUT
from rollout.batch import Batch
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from trainer.algorithms.registry import roles_of
from trainer.memory.estimate import Estimate, Hardware
from trainer.memory.shape import shapes_of
from workers.attention.choice import installed_kernels
from workers.runtime.device import GIB, has_native_bf16

STOCK_TOKENS = 16384
GENERATED_TOKENS = 8
# In fp32, rounding explains less than this share of the gradient's norm.
SMALLEST_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Case:
    """A model and a batch. Response lengths are spread evenly from the shortest to the longest."""

    shape: str
    prompts: int = 16
    samples: int = 8
    prompt_length: int = 256
    shortest_response: int = 128
    longest_response: int = 512
    lora_rank: int = 0
    tokens: int | None = None

    def batch(self, seed: int = 0) -> Batch:
        lengths = range(
            min(self.shortest_response, self.longest_response), self.longest_response + 1
        )
        vocabulary = SHAPES[self.shape].vocab_size
        return random_batch(
            vocabulary, self.prompts, self.samples, self.prompt_length, lengths, seed
        )


@contextmanager
def workers_for(
    case: Case, folder: Path, compiled: bool, precision: str = "auto"
) -> Iterator[Driver]:
    """Started as a launch would start them, with the plan's own settings."""
    line = [
        "data.train_files=none",
        f"data.train_batch_size={case.prompts}",
        "algorithm.adv_estimator=grpo",
        f"data.max_prompt_length={case.prompt_length}",
        f"data.max_response_length={case.longest_response}",
        f"{MODEL}.path={folder}",
        f"{MODEL}.lora_rank={case.lora_rank}",
        f"{ACTOR}.use_torch_compile={compiled}",
        f"{ACTOR}.ppo_max_token_len_per_gpu={case.tokens or 'null'}",
        f"{ROLLOUT}.n={case.samples}",
        f"{ROLLOUT}.name=hf",
        "trainer.launcher=local",
        f"trainer.precision={precision}",
        f"trainer.device={machine.device()}",
        f"trainer.default_local_dir={folder}",
    ]
    with started(load_config(line), folder / "logs") as workers:
        yield workers


def check_gradient(
    case: Case, folder: Path, compiled: bool, precision: str = "auto"
) -> dict[str, Any]:
    """Against stock transformers in fp32.

    In 16 bits it may be twice as far from that as stock transformers is, at the same loss scale.
    """
    batch, found = case.batch(), dict[str, Tensor]()
    with workers_for(case, folder, compiled, precision) as workers:
        dtype = _worker(workers).device.dtype
        _keep_gradient(_worker(workers), found)
        scale = workers.update_actor(batch, lr=0).get("actor/loss_scale", 1)
        failures = list(_fallbacks(workers, compiled))
    exact = StockUpdate(folder, batch, torch.float32).gradient()
    error, stock_error = relative_distance(found, exact), 0.0
    if dtype != torch.float32:
        stock_error = relative_distance(StockUpdate(folder, batch, dtype).gradient(scale), exact)
    if not (error < max(2 * stock_error, SMALLEST_TOLERANCE) and math.isfinite(stock_error)):
        failures.append("the gradients differ by more than rounding explains")
    figures = {"error": error, "error_of_stock": stock_error, "loss_scale": scale}
    return figures | {"failures": failures}


def check_update(case: Case, folder: Path, compiled: bool) -> dict[str, Any]:
    batch = case.batch()
    with workers_for(case, folder, compiled) as workers:
        episodes = [
            Episode(prompt, sample)
            for prompt in batch.prompts.values()
            for sample in range(case.samples)
        ]
        # Two whole steps come first, since only the second holds Adam's state beside the engine and
        # the activations.
        for seed in (1, 0):
            workers.generator.sample(episodes, Sampling(GENERATED_TOKENS), "check")
            graphs = _compiled_graphs()
            machine.reset_peak_memory()
            metrics = workers.update_actor(case.batch(seed), lr=1e-6)
        memory = machine.peak_memory()
        seconds = machine.median_seconds(lambda: workers.update_actor(batch, lr=1e-6))
        failures = list(_fallbacks(workers, compiled))
        if _compiled_graphs() != graphs:
            failures.append("a batch of other lengths was compiled anew")
        if not np.isfinite(metrics["actor/grad_norm"]):
            failures.append("the gradient is not finite")
        model, config, peak = workers.models["actor"].info, workers.config, machine.peak_flops()
        flops = model.update_flops(batch) / seconds
        return {
            **_speed(batch, seconds),
            "share_of_peak": flops / peak if peak else None,
            "share_of_measured_rate": flops / model.device_flops,
            "kernel": model.kernel,
            "token_budget": config.actor.ppo_max_token_len_per_gpu,
            "largest_micro_batch": workers.models.planner.last
            and workers.models.planner.last.largest,
            "gradient_checkpointing": bool(config.model.enable_gradient_checkpointing),
            **memory,
            **_estimates(workers),
            "failures": failures,
        }


def check_stock(case: Case, folder: Path, compiled: bool) -> dict[str, Any]:
    """With the largest micro-batch that fits."""
    on_a_gpu = torch.bfloat16 if has_native_bf16(machine.device()) else torch.float16
    dtype = on_a_gpu if machine.device() == "cuda" else torch.float32
    stock = StockUpdate(folder, batch := case.batch(), dtype)
    if compiled:
        stock.compile()
    for rows in stock.micro_batch_sizes(case.tokens or STOCK_TOKENS):
        try:
            stock.step(rows)
            machine.reset_peak_memory()
            seconds = machine.median_seconds(lambda: stock.step(rows))  # noqa: B023
            return {
                **_speed(batch, seconds),
                "rows_per_micro_batch": rows,
                **machine.peak_memory(),
                "failures": [],
            }
        except torch.OutOfMemoryError:
            stock.model.zero_grad()
        gc.collect()
    return {"remark": "Stock transformers ran out of memory on a single row.", "failures": []}


def _speed(batch: Batch, seconds: float) -> dict[str, float]:
    """Each row counts with its prompt, however a side computes it."""
    return {
        "seconds": seconds,
        "tokens_per_second": float((batch.lengths + batch.prompt_lengths).sum()) / seconds,
    }


def _estimates(workers: Driver) -> dict[str, float]:
    """Of an update's tensors, for a micro-batch that fills the budget and for the largest one."""
    if machine.device() != "cuda" or not workers.models.planner.last:
        return {}
    device, shapes = _worker(workers).device, shapes_of(roles_of(workers.config))
    hardware = Hardware(1, device.capacity, device.dtype.itemsize, taken=0)
    as_run = workers.config.with_values(
        {f"{ACTOR}.ppo_max_token_len_per_gpu": workers.models.planner.last.largest}
    )
    return {
        name: sum(Estimate(config, roles_of(config), shapes, hardware).phases()["update"].values())
        / GIB
        for name, config in (
            ("planned_gib", workers.config),
            ("estimated_for_this_batch_gib", as_run),
        )
    }


def _fallbacks(workers: Driver, compiled: bool) -> Iterator[str]:
    model, device = workers.models["actor"].info, _worker(workers).device
    if model.unpackable_because:
        yield f"the model was not packed, since {model.unpackable_because}"
    elif installed_kernels(device.torch_device) and model.kernel == "sdpa":
        yield "attention fell back to SDPA"
    if compiled and (device.compiler.failure or not device.compiler.variants):
        yield f"torch.compile fell back to eager execution: {device.compiler.failure}"


def _worker(workers: Driver) -> Any:
    return workers.group.worker


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _keep_gradient(worker: Any, found: dict[str, Tensor]) -> None:
    """Takes the place of the optimizer's step."""
    network = worker.training.models["actor"].module.network

    def keep(lr: float) -> float:
        found.update(
            {name: parameter.grad.full_tensor() for name, parameter in network.named_parameters()}
        )
        return 0.0

    worker.training.learners["actor"].optimizer.step = keep


def relative_distance(found: dict[str, Tensor], exact: dict[str, Tensor]) -> float:
    """As a share of the whole gradient's norm."""
    squares = [
        torch.stack([(found[name] - tensor).square().sum(), tensor.square().sum()])
        for name, tensor in exact.items()
    ]
    error, size = torch.stack(squares).sum(0).sqrt().tolist()
    return error / size
