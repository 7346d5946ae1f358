"""The arguments and environment variables with which vLLM runs inside a worker."""

import functools
import importlib.util
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from config.schema import ROLLOUT, DataConfig
from rollout.engines.memory import FP32_BYTES, cached_numbers_per_token
from rollout.engines.settings import EngineSettings
from rollout.models.files import quantization_of
from rollout.models.meta_model import (
    head_size,
    linear_attention_layers,
    recurrent_state_size,
    with_overrides,
)
from rollout.models.specs import vllm_spec_of

CPU_CACHE_BYTES = 2**30
CPU_BLOCK_TOKENS = 32
CPU_WORKER = "rollout.engines.vllm.cpu_worker.CpuWorker"
LONGEST_SOCKET_FOLDER = 64
LOG_PROBS_MODE = "processed_logprobs"
TEMPERATURES = (0.01, 2.0)
# Rounding a router's weights to fp8 would change which experts a token gets.
ROUTERS = ("*.gate", "*router")


def vllm_environment(device: str) -> dict[str, str]:
    """Return the environment variables that must be set before vLLM is imported."""
    shared = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    if len(tempfile.gettempdir()) > LONGEST_SOCKET_FOLDER:
        # vLLM puts Unix sockets there, whose paths hold only 107 bytes.
        shared["VLLM_RPC_BASE_PATH"] = "/tmp"
    if device == "cpu":
        return {**shared, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # Ray shows a worker one GPU, and these all-reduce kernels need to see the peers' too.
    return {**shared, "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}


def vllm_arguments(
    settings: EngineSettings, folder: Path, architecture: Any, dtype: Any, rank: int, ranks: int
) -> dict[str, Any]:
    """Return one rank's engine arguments, with the user's `engine_kwargs.vllm` merged in."""
    rollout, max_length, on_gpu = settings.rollout, settings.context_length, settings.on_gpu
    # On a CPU, chunked prefill fails on requests with a seed.
    chunked = rollout.enable_chunked_prefill and on_gpu
    arguments: dict[str, Any] = {
        "model": str(folder),
        "dtype": dtype,
        "trust_remote_code": settings.model.trust_remote_code,
        "hf_overrides": settings.model.override_config,
        # For a folder that also has Mistral's own files, vLLM would expect other tensor names.
        "config_format": "hf",
        "tokenizer_mode": "hf",
        # The weights come with the first sync, so no file is read.
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        # The model's own generation config must add nothing to a request's sampling.
        "generation_config": "vllm",
        # These are the log-probs after temperature, top-k and top-p, as the trainer computes them.
        "logprobs_mode": LOG_PROBS_MODE,
        # The ranks of a replica each sample, so they need the same seed.
        "seed": settings.seed + rank // rollout.tensor_model_parallel_size,
        # The workers exist already, and vLLM joins their process group.
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "enable_expert_parallel": rollout.expert_parallel_size > 1,
        "distributed_timeout_seconds": int(settings.timeout_s),
        "disable_custom_all_reduce": True,
        "disable_log_stats": True,
        "max_model_len": max_length,
        "max_num_seqs": rollout.max_num_seqs,
        "max_num_batched_tokens": max(
            rollout.max_num_batched_tokens, rollout.max_num_seqs, 0 if chunked else max_length
        ),
        "enable_chunked_prefill": chunked,
        "enable_prefix_caching": rollout.enable_prefix_caching,
        "enforce_eager": rollout.enforce_eager or not on_gpu,
    }
    # vLLM quantizes each layer as its weights arrive, in blocks of 128 by 128 as verl does.
    if rollout.quantization:
        arguments |= {
            "quantization": "fp8_per_block",
            "quantization_config": {"ignore": list(ROUTERS)},
        }
    if settings.records_experts:
        # On a GPU, vLLM keeps the choices beside its prefix cache. On a CPU, it would have none for
        # a cached prefix.
        arguments |= {"enable_return_routed_experts": True, "enable_prefix_caching": on_gpu}
    spec = vllm_spec_of(architecture, settings.has_images)
    # Only a function can remove parts of the config.
    if spec.vllm_has_text_class or quantization_of(folder):
        arguments["hf_overrides"] = functools.partial(
            _config_to_run, settings.model.override_config, spec.vllm_has_text_class
        )
    if spec.images and settings.has_images:
        arguments |= {
            "skip_tokenizer_init": False,  # It sizes its encoder's cache by its own processor.
            "limit_mm_per_prompt": {"video": 0},
            "mm_device_do_normalize": False,
            "mm_processor_cache_gb": 0,
            "skip_mm_profiling": not on_gpu,
            # The encoder's budget is this too, and must hold any image that fits a prompt.
            "max_num_batched_tokens": max(
                arguments["max_num_batched_tokens"], settings.data.max_prompt_length
            ),
            **_largest_image(settings.data, architecture),
        }
    elif architecture.get_text_config() is not architecture and not spec.vllm_has_text_class:
        # vLLM's multimodal classes always need the tokenizer.
        arguments |= {"skip_tokenizer_init": False, "language_model_only": True}
    if on_gpu:
        arguments |= {
            "enable_sleep_mode": settings.sleeps,
            "gpu_memory_utilization": settings.gpu_memory_utilization,
            "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        }
        if _needs_other_attention(architecture, rollout.engine_kwargs.vllm):
            sees_ahead = spec.images == "square" and settings.has_images
            arguments["attention_backend"] = _attention_on_a_b200(architecture, dtype, sees_ahead)
    else:
        one_row = (
            (max_length + 2 * CPU_BLOCK_TOKENS)
            * cached_numbers_per_token(architecture)
            * dtype.itemsize
        )
        if recurrent_layers := linear_attention_layers(architecture):
            # For a recurrent state, it needs chunked prefill.
            arguments["enable_prefix_caching"] = False
            # vLLM grows a block of the KV cache to the size of a state, and a row takes at least
            # one in each layer.
            one_row += 2 * FP32_BYTES * recurrent_state_size(architecture) * recurrent_layers
        episodes = settings.mode.groups_in_flight * rollout.n
        rows = min(rollout.max_num_seqs, math.ceil(episodes / ranks))
        # Whatever the upper bound, the cache must have room for the longest row.
        cache_bytes = max(min(rows * one_row, CPU_CACHE_BYTES), 2 * one_row, CPU_CACHE_BYTES // 32)
        arguments |= {
            "kv_cache_memory_bytes": cache_bytes,
            "block_size": CPU_BLOCK_TOKENS,
            "worker_cls": CPU_WORKER,
        }
    return _merged(_merged(arguments, dict(spec.vllm_arguments)), rollout.engine_kwargs.vllm)


def obstacle_to_kept_sets(arguments: dict[str, Any]) -> str | None:
    """Return an argument with which vLLM samples by another path, where no set can be read."""
    other_paths = (
        "speculative_config",
        "spec_method",
        "spec_model",
        "enable_batch_sharded_sampling",
    )
    given = [name for name in other_paths if arguments.get(name)]
    if arguments.get("logprobs_mode", LOG_PROBS_MODE) != LOG_PROBS_MODE:
        given.append("logprobs_mode")
    return f"{ROLLOUT}.engine_kwargs.vllm.{given[0]}" if given else None


def obstacle_to_top_log_probs(arguments: dict[str, Any], count: int) -> str | None:
    """Return an argument with which vLLM reports fewer log-probs, or not those as sampled."""
    if arguments.get("logprobs_mode", LOG_PROBS_MODE) != LOG_PROBS_MODE:
        return f"{ROLLOUT}.engine_kwargs.vllm.logprobs_mode"
    is_too_few = 0 <= arguments.get("max_logprobs", count) < count  # With -1 there is no limit.
    return f"{ROLLOUT}.engine_kwargs.vllm.max_logprobs" if is_too_few else None


def _config_to_run(overrides: dict[str, Any], is_text_only: bool, config: Any) -> Any:
    """Return a model's config without its quantization, and perhaps without its towers.

    vLLM gets weights that are already dequantized.
    """
    # vLLM first asks whether the function changes the model's type.
    if config.model_type.startswith("dummy_"):
        return config
    text = with_overrides(config, overrides).get_text_config()
    if not is_text_only:
        return config
    text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text.model_type]]
    text.tie_word_embeddings = config.tie_word_embeddings
    return text


def _merged(ours: dict[str, Any], users: dict[str, Any]) -> dict[str, Any]:
    """Merge nested mappings too, so that setting one of its keys does not undo the others."""
    merged = ours | users
    for name, value in users.items():
        if isinstance(value, dict) and isinstance(ours.get(name), dict):
            merged[name] = _merged(ours[name], value)
    return merged


def _largest_image(data: DataConfig, architecture: Any) -> dict[str, Any]:
    """Limit images to what fits a prompt, or vLLM would reserve memory for the model's largest."""
    vision = architecture.vision_config
    if not hasattr(vision, "spatial_merge_size"):  # Its images or tiles have one size.
        return {}
    in_a_prompt = data.max_prompt_length * (vision.patch_size * vision.spatial_merge_size) ** 2
    most = min(data.max_pixels or in_a_prompt, in_a_prompt)
    return {
        "mm_processor_kwargs": {
            "min_pixels": min(data.min_pixels or most, most),
            "max_pixels": most,
        }
    }


def _needs_other_attention(architecture: Any, users: dict[str, Any]) -> bool:
    """Return whether vLLM would choose FlashInfer, as on a B200, without its prebuilt kernels.

    It would then compile or download them.
    """
    attention = users.get("attention_config") or {}
    has_chosen = users.get("attention_backend") or attention.get("backend")
    has_latent_attention = getattr(architecture.get_text_config(), "kv_lora_rank", None)
    if has_chosen or has_latent_attention or importlib.util.find_spec("flashinfer_cubin"):
        return False
    return torch.cuda.get_device_capability()[0] == 10


def _attention_on_a_b200(architecture: Any, dtype: Any, sees_ahead: bool) -> str:
    """Return FlashAttention where it can run the model.

    `sees_ahead` says whether an image's tokens see later ones.

    For heads above 128 vLLM may fall back to FlashAttention 2, which ends at 256 and has no mask
    for images.
    """
    text = architecture.get_text_config()
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    fits = all(
        size % 8 == 0 and size <= (128 if sees_ahead else 256) for size in map(head_size, layers)
    )
    return "FLASH_ATTN" if fits and dtype != torch.float32 else "TRITON_ATTN"
