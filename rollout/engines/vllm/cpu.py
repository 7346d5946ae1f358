"""Workarounds for vLLM's CPU backend."""

from contextlib import AbstractContextManager
from typing import Any

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from config.system.machine import patched


def without_shared_memory() -> AbstractContextManager[None]:
    """Make an engine that is built within this context run its tensor parallelism over gloo.

    vLLM's own shared-memory segments have fixed names, so a second job on the machine could not start.
    """
    return patched(CpuCommunicator, "_all_group_ranks_share_shm_group_name", lambda self: False)


def repack(model: Any) -> None:
    """Repack the weights for the CPU kernels. A reload leaves those of a tied head and of the experts stale."""
    for module in model.modules():
        if isinstance(module, ParallelLMHead):
            module.quant_method.process_weights_after_loading(module)
        elif isinstance(module, RoutedExperts):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
