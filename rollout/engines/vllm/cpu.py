"""Workarounds for vLLM's CPU backend."""

import functools
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
    RoutedExpertsCapturer,
    bind_routed_experts_capturer,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead


def without_shared_memory() -> AbstractContextManager[object]:
    """Make an engine that is built within this context run its tensor parallelism over gloo.

    vLLM's own shared-memory segments have fixed names, so a second job on the machine could not
    start.
    """
    return patch.object(
        CpuCommunicator, "_all_group_ranks_share_shm_group_name", lambda self: False
    )


def repack(model: Any) -> None:
    """Repack the weights for the CPU kernels.

    A reload leaves those of a tied head and of the experts stale.
    """
    for module in model.modules():
        if isinstance(module, ParallelLMHead):
            module.quant_method.process_weights_after_loading(module)
        elif isinstance(module, RoutedExperts):
            kernel = module.quant_method.moe_kernel.fused_experts
            kernel.process_weights_after_loading(module)
            kernel.apply = functools.partial(_apply_local_experts, kernel)


def _apply_local_experts(
    kernel: Any, *, topk_ids: Tensor, topk_weights: Tensor, **options: Any
) -> None:
    """Give the experts of other ranks no weight.

    The CPU kernel ignores the map of expert parallelism.
    """
    if (expert_map := options["expert_map"]) is not None:
        local_ids = expert_map[topk_ids]
        topk_ids = local_ids.clamp(min=0).to(topk_ids.dtype)
        topk_weights = topk_weights * (local_ids >= 0)
    type(kernel).apply(kernel, topk_ids=topk_ids, topk_weights=topk_weights, **options)


def record_experts(engine: Any, worker: Any) -> None:
    """Put the chosen experts where `enable_return_routed_experts` would on a GPU.

    That option needs a model runner that CPUs lack.

    Without a prefix cache, every position of a request goes through the model, so no other store is
    needed.
    """
    runner, execute = worker.model_runner, worker.model_runner.execute_model
    capturer = RoutedExpertsCapturer(
        worker.vllm_config.scheduler_config.max_num_batched_tokens, worker.vllm_config
    )
    bind_routed_experts_capturer(worker.get_model(), capturer)

    def execute_and_record(scheduled: Any, *args: Any, **options: Any) -> Any:
        output = execute(scheduled, *args, **options)
        choices = capturer.snapshot_routing_data(scheduled.total_num_scheduled_tokens).numpy()
        end = 0
        for row, request_id in enumerate(runner.input_batch.req_ids if len(choices) else ()):
            chunks = engine.output_processor.request_states[request_id].routed_experts
            # A request that was preempted computes its earlier positions again.
            repeated = sum(map(len, chunks)) - runner.input_batch.num_computed_tokens_cpu[row]
            start, end = end, end + scheduled.num_scheduled_tokens[request_id]
            chunks.append(choices[start + repeated : end])
        return output

    runner.execute_model = execute_and_record
