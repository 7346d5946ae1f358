"""vLLM's CPU worker, with sleep, cheaper operations, and one prefill for each prompt."""

import ctypes
import functools
import mmap
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.v1.worker.cpu_worker import CPUWorker

from rollout.engines.vllm.cpu_lora import CpuLora
from rollout.engines.vllm.cpu_prefill import share_prefills
from rollout.engines.vllm.cpu_sampler import skip_drawn_numbers, use_inverse_cdf

# The fused norm takes only rows that fill whole vectors.
VECTOR_ELEMENTS = 32


class CpuWorker(CPUWorker):
    """vLLM builds this class by the name in its `worker_cls` argument."""

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        use_inverse_cdf(self.model_runner.sampler)
        skip_drawn_numbers(self.model_runner)
        lora = None
        if self.vllm_config.lora_config:
            lora = CpuLora(self.model_runner.lora_manager._adapter_manager)
            if not self.model_config.is_hybrid:  # vLLM's own leaves out sliding windows.
                self.model_runner._zero_block_ids = self._zero_blocks
        share_prefills(self.model_runner, lora)
        for layer in self.get_model().modules():
            if type(layer) is RMSNorm and layer.has_weight and not layer.variance_size_override:
                layer.forward = functools.partial(_add_and_normalize, layer)

    def sleep(self, level: int = 1) -> None:
        """Give up the KV cache and the packed weights.

        The weight sync that follows every sleep packs them anew.
        """
        for cache in self.model_runner.kv_caches:
            _release_pages(cache)
        for layer in self.get_model().modules():
            if hasattr(layer, "cpu_linear"):
                layer.cpu_linear = None

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Do nothing, since a page of the cache comes back when it is next written."""

    def _zero_blocks(self, block_ids: list[int]) -> None:
        for cache in self.model_runner.kv_caches:
            cache[block_ids] = 0


def _add_and_normalize(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """Call vLLM's fused kernel where it applies.

    On a CPU, vLLM leaves that fusion to torch.compile.
    """
    has_one_dtype = residual is not None and x.dtype == residual.dtype == norm.weight.dtype
    if residual is None or not has_one_dtype or x.shape[-1] % VECTOR_ELEMENTS:
        return norm.forward_native(x, residual)
    x, residual = x.contiguous(), residual.contiguous()
    torch.ops._C.fused_add_rms_norm(x, residual, norm.weight, norm.variance_epsilon)
    return x, residual


def _release_pages(tensor: Tensor) -> None:
    """Return a tensor's memory to the system. It keeps its address, and its contents are lost."""
    storage = tensor.untyped_storage()
    # Only whole pages can go, and those at either end may hold other data.
    first_page = -(-storage.data_ptr() // mmap.PAGESIZE)
    pages = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE - first_page
    start = ctypes.c_void_p(first_page * mmap.PAGESIZE)
    size = ctypes.c_size_t(max(pages, 0) * mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
