"""Mends for vLLM's CPU back end."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead


def without_shared_memory() -> AbstractContextManager[Any]:
    """Tensor parallelism over gloo. vLLM's own segments have fixed names, so a second job could not start."""
    return mock.patch.object(CpuCommunicator, "_all_group_ranks_share_shm_group_name", return_value=False)


def repack(model: Any) -> None:
    """The CPU kernels read repacked weights, and a reload leaves those of a tied head and of experts stale."""
    for module in model.modules():
        if isinstance(module, ParallelLMHead):
            module.quant_method.process_weights_after_loading(module)
        elif isinstance(module, RoutedExperts):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
