"""Choose the inference engine, and check that it can do what the config asks."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from config.schema import ROLLOUT, Config, RolloutConfig
from rollout.engines.vllm.arguments import (
    TEMPERATURES,
    obstacle_to_kept_sets,
    obstacle_to_top_log_probs,
)
from rollout.engines.vllm.lora_support import obstacle_to_adapters
from rollout.models.experts import choices_per_token
from rollout.models.meta_model import linear_attention_layers
from rollout.models.specs import vllm_spec_of
from workers.runtime.device import has_native_bf16


def engine_name(rollout: RolloutConfig, has_vllm: bool) -> str:
    if rollout.name != "auto":
        return rollout.name
    return "vllm" if has_vllm else "hf"


def engine_problems(config: Config, has_vllm: bool) -> Iterator[str]:
    if not config.needs_engine:
        return
    rollout, device = config.rollout, config.trainer.device
    is_vllm = engine_name(rollout, has_vllm) == "vllm"
    if is_vllm and not has_vllm:
        yield (
            f"{ROLLOUT}.name=vllm, but no build of vLLM for trainer.device={device} is installed. "
            f"The vllm extra has the one for GPUs. Install it, or use {ROLLOUT}.name=hf."
        )
    for key in (f"{ROLLOUT}.temperature", f"{ROLLOUT}.val_kwargs.temperature"):
        temperature = config.value(key)
        if is_vllm and temperature and not TEMPERATURES[0] <= temperature <= TEMPERATURES[1]:
            yield f"{key}={temperature:g} is outside vLLM's range. Choose from 0.01 to 2."
    obstacle = obstacle_to_kept_sets(rollout.engine_kwargs.vllm)
    if is_vllm and obstacle and rollout.is_truncated and not config.trainer.val_only:
        yield (
            f"With {obstacle}, vLLM cannot tell the update which tokens top_p or top_k has kept. "
            f"Remove that key, or set {ROLLOUT}.top_p=1 and {ROLLOUT}.top_k=-1."
        )
    top_k = config.actor.policy_loss.sampler_top_k
    obstacle = obstacle_to_top_log_probs(rollout.engine_kwargs.vllm, top_k)
    if is_vllm and top_k and obstacle:
        yield (
            f"With {obstacle}, vLLM cannot report the {top_k} likeliest tokens as they were "
            "sampled, which loss_mode=score_centering reads. Remove that key."
        )
    if rollout.tensor_model_parallel_size > 1 and not is_vllm:
        yield (
            "The built-in engine has no tensor parallelism. Set "
            f"{ROLLOUT}.tensor_model_parallel_size=1, or use vLLM."
        )
    is_vllm_on_gpu = is_vllm and device == "cuda"
    if rollout.quantization and not is_vllm_on_gpu:
        yield f"{ROLLOUT}.quantization={rollout.quantization} needs vLLM on a GPU. Remove the key."
    replays_experts = config.actor.router_replay.mode == "R3"
    if is_vllm_on_gpu and replays_experts and not rollout.enable_prefix_caching:
        yield (
            "For R3, vLLM keeps the chosen experts in its prefix cache. Set "
            f"{ROLLOUT}.enable_prefix_caching=true."
        )


def needs_bf16_on_a_cpu(architecture: Any) -> bool:
    """Return whether vLLM's CPU build runs this model in no other precision."""
    return bool(choices_per_token(architecture) or linear_attention_layers(architecture))


def vllm_problems(config: Config, architecture: Any, runs_here: bool) -> Iterator[str]:
    """Yield the reasons why vLLM could not run this model.

    A cluster's nodes have packages of their own.
    """
    spec = vllm_spec_of(architecture, config.has_images)
    instead = f"use the built-in engine with {ROLLOUT}.name=hf"
    for package in spec.vllm_packages:
        if runs_here and not importlib.util.find_spec(package):
            yield (
                f"vLLM imports {package} for a model of the type {architecture.model_type}. "
                f"Install it, or {instead}."
            )
    if config.session.max_rank and (obstacle := obstacle_to_adapters(architecture)):
        yield obstacle
    if config.trainer.device != "cpu":
        return
    precision = config.trainer.precision
    falls_back = precision == "auto" and runs_here and not has_native_bf16("cpu")
    if needs_bf16_on_a_cpu(architecture) and (precision in ("fp16", "fp32") or falls_back):
        yield (
            "On a CPU, vLLM has experts and linear attention only in bf16. Set "
            f"trainer.precision=bf16, or {instead}."
        )
    if config.has_images and spec.images == "square":
        yield (
            "On a CPU, vLLM cannot let the tokens of an image attend to each other. To train on "
            f"images, {instead}."
        )
