"""The arguments and environment with which vLLM runs inside a worker."""

import tempfile
from pathlib import Path
from typing import Any

from config.schema import Config
from rollout.families import FAMILIES
from rollout.skeleton import head_size

GPU_SHARE = 0.7
CPU_CACHE_BYTES = 2**30
CPU_BLOCK_TOKENS = 32
LONGEST_SOCKET_FOLDER = 64
TEMPERATURES = (0.01, 2.0)


def vllm_environment(device: str) -> dict[str, str]:
    """To be set before vLLM is imported."""
    shared = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    if len(tempfile.gettempdir()) > LONGEST_SOCKET_FOLDER:
        shared["VLLM_RPC_BASE_PATH"] = "/tmp"
    if device == "cpu":
        # Even an eager engine would compile its sampler, which takes longer than it ever saves.
        return {**shared, "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
    # Ray shows a worker one GPU, and these all-reduce kernels need to see the peers' too.
    return {**shared, "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}


def vllm_arguments(
    config: Config, folder: Path, architecture: Any, dtype: Any, rank: int, ranks: int
) -> dict[str, Any]:
    rollout = config.rollout
    max_length = config.context_length
    on_gpu = config.trainer.device == "cuda"
    # On a CPU, chunked prefill fails on requests with a seed.
    chunked = rollout.enable_chunked_prefill and on_gpu
    arguments: dict[str, Any] = {
        "model": str(folder),
        "dtype": dtype,
        "trust_remote_code": config.model.trust_remote_code,
        "hf_overrides": config.model.override_config,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "seed": config.trainer.seed + rank // rollout.tensor_model_parallel_size,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "distributed_timeout_seconds": int(config.actor_rollout_ref.nccl_timeout),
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
    if architecture.model_type in FAMILIES:
        arguments |= {
            "skip_tokenizer_init": False,  # It sizes its encoder's cache by its own processor.
            "limit_mm_per_prompt": {"video": 0},
            "mm_device_do_normalize": False,
            "mm_processor_cache_gb": 0,
            "skip_mm_profiling": not on_gpu,
            # The encoder's budget is this too, and must hold any picture that fits a prompt.
            "max_num_batched_tokens": max(arguments["max_num_batched_tokens"], config.data.max_prompt_length),
        }
    if on_gpu:
        arguments |= {
            "enable_sleep_mode": rollout.free_cache_engine,
            "gpu_memory_utilization": rollout.gpu_memory_utilization or GPU_SHARE,
            "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        }
    else:
        one_row = (max_length + 2 * CPU_BLOCK_TOKENS) * _cached_numbers_per_token(architecture) * dtype.itemsize
        rows = min(rollout.max_num_seqs, -(-config.data.train_batch_size * rollout.n // ranks))
        cache_bytes = max(min(rows * one_row, CPU_CACHE_BYTES), 2 * one_row, CPU_CACHE_BYTES // 32)
        arguments |= {"kv_cache_memory_bytes": cache_bytes, "block_size": CPU_BLOCK_TOKENS}
    return arguments | rollout.engine_kwargs.vllm


def _cached_numbers_per_token(architecture: Any) -> int:
    text = architecture.get_text_config()
    return 2 * text.num_hidden_layers * head_size(text) * getattr(text, "num_key_value_heads", text.num_attention_heads)
