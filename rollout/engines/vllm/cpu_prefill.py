"""Prefill a prompt once for all its samples.

vLLM's prefix cache holds whole blocks, so each sample computes the rest of the prompt again. On a
CPU that is a tenth of generation. Here the linear layers, which are most of that cost, compute each
repeated token once.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.linear import LinearBase

from rollout.batch import Array
from rollout.engines.vllm.cpu_lora import CpuLora


def share_prefills(runner: Any, lora: CpuLora | None) -> None:
    """Wrap the model runner's forward pass."""
    forward = runner._model_forward
    modules = list(runner.get_model().modules())
    # A wrapper for LoRA runs in the place of its layer.
    wrappers = {one.base_layer: one for one in modules if isinstance(one, BaseLayerWithLoRA)}
    layers = [wrappers.get(layer, layer) for layer in modules if isinstance(layer, LinearBase)]

    def forward_once_per_prompt(**inputs: Any) -> Any:
        with _computing_once(layers, _first_occurrences(runner), lora):
            return forward(**inputs)

    runner._model_forward = forward_once_per_prompt


def _first_occurrences(runner: Any) -> Array:
    """Return, for each token of this step, the index of a token with the same context.

    It may be its own.
    """
    batch = runner.input_batch
    offsets = runner.query_start_loc.np[: batch.num_reqs + 1]
    cached = batch.num_computed_tokens_cpu[: batch.num_reqs]
    sources = np.arange(offsets[-1])
    ends: dict[tuple[Any, ...], int] = {}
    prefilling = np.flatnonzero(cached < batch.num_prompt_tokens[: batch.num_reqs])
    # The request with the least in the cache comes first, as it computes every position that the
    # others do.
    for row in sorted(prefilling, key=lambda row: cached[row]):
        request, start, end = runner.requests[batch.req_ids[row]], offsets[row], offsets[row + 1]
        if not request.mm_features:  # Equal tokens may stand for different images.
            # Equal tokens in other blocks of the cache may have been computed with older weights.
            first_full_block = request.block_ids[0][:-1][:1]
            context = (
                batch.token_ids_cpu[row, : cached[row] + end - start].tobytes(),
                batch.request_lora_mapping[row],
                *first_full_block,
            )
            sources[start:end] += ends.setdefault(context, end) - end
    return sources


@contextmanager
def _computing_once(
    layers: list[nn.Module], sources: Array, lora: CpuLora | None
) -> Iterator[None]:
    """Make the layers compute only the tokens in `sources`, and copy the results to the others."""
    distinct, copies = map(torch.from_numpy, np.unique(sources, return_inverse=True))
    is_reduced = False

    def reduce(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal is_reduced
        is_reduced = bool(args) and args[0].ndim == 2 and len(args[0]) == len(copies)
        return (args[0].index_select(0, distinct), *args[1:]) if is_reduced else args

    def expand(_: nn.Module, __: Any, output: Any) -> Any:
        if not is_reduced:
            return output
        if isinstance(output, Tensor):
            return output.index_select(0, copies)
        return output[0].index_select(0, copies), *output[1:]

    with ExitStack() as hooks:
        if lora and len(distinct) < len(copies):
            hooks.enter_context(lora.accepting_only(distinct.tolist()))
        for layer in layers if len(distinct) < len(copies) else ():
            hooks.enter_context(layer.register_forward_pre_hook(reduce))
            hooks.enter_context(layer.register_forward_hook(expand))
        yield
