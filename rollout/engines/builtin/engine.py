"""A batched, KV-cached engine on transformers, for machines without vLLM."""

import bisect
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from rollout.batch import shared_length
from rollout.engines.adapters import Updates
from rollout.engines.base import Completion, Part, Request, require_all_loaded, require_weights
from rollout.engines.builtin.adapters import RowAdapters
from rollout.engines.builtin.attention import use_decode_attention
from rollout.engines.builtin.decode_batch import DecodeBatch, is_plain, prompt_key
from rollout.engines.builtin.prefix_cache import BLOCK_TOKENS, PrefixCache
from rollout.engines.grammars import Grammars
from rollout.engines.memory import GenerationMemory
from rollout.engines.running import RunningRequest
from rollout.models.experts import ChoiceRecorder
from rollout.models.meta_model import stored_tensors

# A vision tower works on several patches for each token that it gives the language model.
PATCHES_PER_TOKEN = 4
# The activations of prefill may take this fraction of the engine's memory from the KV cache.
PREFILL_MEMORY_FRACTION = 0.125
MIN_PREFILL_TOKENS = 64
PREFIX_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class Limits:
    """Bounds on what the engine has in flight.

    A request that exceeds `memory_bytes` by itself runs alone.
    """

    rows: int
    prefill_tokens: int = 8192
    memory_bytes: float = math.inf
    prefix_cache_bytes: int = PREFIX_CACHE_BYTES
    """The host memory for the prefix cache. With 0, there is none."""
    mixes_samplings: bool = False
    """Whether requests with different `Sampling` share a batch, which changes their rounding."""


class BuiltinEngine:
    """An `Engine` that decodes in batches with a transformers model and its KV cache."""

    uses_checkpoint_names = False

    def __init__(
        self,
        meta_model: Any,
        device: torch.device,
        limits: Limits,
        records_experts: bool = False,
        grammars: Grammars | None = None,
    ) -> None:
        self.version: int | None = None
        self._model = meta_model.eval().requires_grad_(False)
        use_decode_attention(meta_model)
        self._device, self._grammars = device, grammars
        self._recorder = ChoiceRecorder(meta_model) if records_experts else None
        self._adapters = RowAdapters(meta_model, device)
        self._max_rows, self._mixes_samplings = limits.rows, limits.mixes_samplings
        self.working_bytes = limits.memory_bytes
        self._memory = GenerationMemory.of(meta_model.config, meta_model.dtype.itemsize)
        affordable = PREFILL_MEMORY_FRACTION * limits.memory_bytes / self._memory.per_prefill_token
        self._prefill_tokens = int(min(limits.prefill_tokens, max(affordable, MIN_PREFILL_TOKENS)))
        can_cache = not meta_model._is_stateful and is_plain(DynamicCache(config=meta_model.config))
        self._prefixes = (
            PrefixCache(limits.prefix_cache_bytes)
            if limits.prefix_cache_bytes and can_cache
            else None
        )
        self._waiting: dict[int, Request] = {}
        self._batches: list[DecodeBatch] = []
        # Buffers stay on the device through a sleep, since a sync sends only the persistent ones.
        for buffer in meta_model.buffers():
            buffer.data = buffer.to(device)
        self.wake("weights")

    def add(self, request: Request) -> None:
        require_weights(self)
        if request.constraint and not self._grammars:
            raise RuntimeError(
                "An engine that was built without grammars cannot follow a constraint."
            )
        self._waiting[request.id] = request

    def add_adapter(self, name: str, updates: Updates) -> None:
        self._adapters.add(name, updates)

    def remove_adapter(self, name: str) -> None:
        self._adapters.remove(name)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        self._admit()
        ended = []
        for batch in self._batches:
            batch.advance(self._recorder, self._prefixes, require_weights(self))
            ended += [
                row.completion(finish) for row in batch.rows if (finish := row.finish) is not None
            ]
        self.abort([completion.id for completion in ended])
        # Merging comes last, when every batch has a cache and no row that has ended.
        self._batches[1:] = [batch for batch in self._batches[1:] if not self._try_merge(batch)]
        return ended

    def running(self, ids: Collection[int]) -> list[RunningRequest]:
        return [row for batch in self._batches for row in batch.rows if row.request.id in ids]

    @torch.inference_mode()
    def abort(self, ids: Sequence[int]) -> None:
        for request_id in ids:
            self._waiting.pop(request_id, None)
        for batch in self._batches:
            batch.drop(set(ids))
        self._batches = [batch for batch in self._batches if batch.rows]

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        # A load that fails halfway must leave the engine without a version.
        self.version = None
        self.clear_prefix_cache()
        targets = stored_tensors(self._model)
        for name, tensor in weights:
            targets.pop(name).copy_(tensor)
        require_all_loaded(set(targets))
        self.version = version

    def clear_prefix_cache(self) -> None:
        if self._prefixes:
            self._prefixes.clear()

    def sleep(self) -> None:
        self.version = None
        self.clear_prefix_cache()
        self._move_weights(torch.device("meta"))

    def wake(self, part: Part) -> None:
        if part == "weights":
            self._move_weights(self._device)

    def _move_weights(self, device: torch.device) -> None:
        # Swapping contents keeps tied parameters tied.
        for parameter in self._model.parameters():
            torch.utils.swap_tensors(
                parameter, torch.nn.Parameter(torch.empty_like(parameter, device=device), False)
            )

    def _may_share_a_batch(self, one: Request, other: Request) -> bool:
        return self._mixes_samplings or one.sampling == other.sampling

    def _try_merge(self, batch: DecodeBatch) -> bool:
        first = self._batches[0]
        may_share = self._may_share_a_batch(first.rows[0].request, batch.rows[0].request)
        return may_share and first.try_merge(batch)

    def _admit(self) -> None:
        """Start a new batch, once it can match all that is running or take all that is waiting."""
        running = [row.request for batch in self._batches for row in batch.rows]
        free_rows = self._max_rows - len(running)
        min_batch_size = min(len(self._waiting), len(running))
        if not self._waiting or free_rows < min_batch_size:
            return
        oldest = next(iter(self._waiting.values()))
        candidates = [
            request
            for request in self._waiting.values()
            if self._may_share_a_batch(oldest, request)
        ][:free_rows]
        # Memory only grows with the number of requests, so bisection finds the most that fit.
        fitting = bisect.bisect_right(
            range(1, len(candidates) + 1),
            self.working_bytes,
            key=lambda n: self._peak_bytes(running, candidates[:n]),
        )
        if running and fitting < min(min_batch_size, len(candidates)):
            return
        # A request that is too large by itself must still run, and does so alone.
        requests = candidates[: max(fitting, 1)]
        for request in requests:
            del self._waiting[request.id]
        for adapter in dict.fromkeys(request.sampling.adapter for request in requests):
            self._cache_shared_prefix([one for one in requests if one.sampling.adapter == adapter])
        chunk = self._prefill_chunk(requests)
        self._batches.append(
            DecodeBatch(self._model, self._device, requests, chunk, self._adapters, self._grammars)
        )

    def _cache_shared_prefix(self, requests: list[Request]) -> None:
        """Prefill once what different prompts of one adapter begin with, such as a system turn."""
        prompts = {request.prompt_ids for request in requests}
        has_images = any(request.image_inputs for request in requests)
        if not self._prefixes or len(prompts) == 1 or has_images:
            return
        # What the first and the last in sorted order share, all share.
        blocks = shared_length([min(prompts), max(prompts)]) // BLOCK_TOKENS
        shared = min(prompts)[: blocks * BLOCK_TOKENS]
        request = replace(requests[0], prompt_ids=shared)
        if len(shared) > self._prefixes.cached_tokens(request):
            batch = DecodeBatch(
                self._model, self._device, [request], self._prefill_tokens, self._adapters
            )
            batch.prefill(self._recorder, self._prefixes)

    def _prefill_chunk(self, requests: list[Request]) -> int | None:
        """Return the tokens per prefill pass, or None if images or states rule out chunks."""
        has_images = any(request.image_inputs for request in requests)
        return None if self._model._is_stateful or has_images else self._prefill_tokens

    def _peak_bytes(self, running: list[Request], new: list[Request]) -> float:
        """Return the memory that these requests need together if each runs to its limit."""
        requests = running + new
        longest_prompt = max(len(request.prompt_ids) for request in requests)
        width = longest_prompt + max(request.max_tokens for request in requests)
        distinct = {prompt_key(request): request for request in new}.values()
        image_tokens = sum(
            len(image.places) for request in distinct for image in request.image_inputs
        )
        prefill = (
            len(distinct) * max(len(request.prompt_ids) for request in new)
            + PATCHES_PER_TOKEN * image_tokens
        )
        return self._memory.total(
            len(requests), width, min(prefill, self._prefill_chunk(new) or prefill)
        )
