"""A batched, KV-cached engine on transformers, for machines without vLLM."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout.batch import Finish
from rollout.engines.base import Completion, Part, Request, require_all_loaded, require_weights
from rollout.engines.builtin.attention import use_decode_attention
from rollout.engines.builtin.decode_batch import DecodeBatch, prompt_key
from rollout.engines.memory import GenerationMemory
from rollout.models.meta_model import stored_tensors

# A vision tower works on several patches for each token that it gives the language model.
PATCHES_PER_TOKEN = 4
# Of the engine's memory, what the activations of prefill may take from the cache.
PREFILL_SHARE = 0.125
FEWEST_PREFILL_TOKENS = 64


@dataclass(frozen=True)
class Limits:
    """What the engine may have in flight. A request that exceeds `memory_bytes` by itself runs alone."""

    rows: int
    prefill_tokens: int = 8192
    memory_bytes: float = math.inf


class BuiltinEngine:
    uses_checkpoint_names = False

    def __init__(self, meta_model: Any, device: torch.device, limits: Limits) -> None:
        self.version: int | None = None
        self._model = meta_model.eval().requires_grad_(False)
        use_decode_attention(meta_model)
        self._device = device
        self._max_rows = limits.rows
        self.working_bytes = limits.memory_bytes
        self._memory = GenerationMemory.of(meta_model.config, meta_model.dtype.itemsize)
        affordable = PREFILL_SHARE * limits.memory_bytes / self._memory.per_prefill_token
        self._prefill_tokens = int(min(limits.prefill_tokens, max(affordable, FEWEST_PREFILL_TOKENS)))
        self._waiting: dict[int, Request] = {}
        self._decode_batches: list[DecodeBatch] = []
        for buffer in meta_model.buffers():
            buffer.data = buffer.to(device)
        self.wake("weights")

    def add(self, request: Request) -> None:
        require_weights(self)
        self._waiting[request.id] = request

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        self._admit()
        ended = []
        for decode_batch in self._decode_batches:
            decode_batch.advance()
            ended += [
                Completion(row.request.id, row.token_ids, row.log_probs, finish)
                for row in decode_batch.rows
                if (finish := row.finish) is not None
            ]
        self.abort([completion.id for completion in ended])
        self._decode_batches[1:] = [
            decode_batch
            for decode_batch in self._decode_batches[1:]
            if not self._decode_batches[0].absorb(decode_batch)
        ]
        return ended

    @torch.inference_mode()
    def abort(self, ids: Sequence[int]) -> list[Completion]:
        wanted = set(ids)
        rows = [
            row
            for decode_batch in self._decode_batches
            for row in decode_batch.rows
            if row.request.id in wanted and row.request.sampling.may_pause
        ]
        for request_id in ids:
            self._waiting.pop(request_id, None)
        for decode_batch in self._decode_batches:
            decode_batch.drop(wanted)
        self._decode_batches = [decode_batch for decode_batch in self._decode_batches if decode_batch.rows]
        return [Completion(row.request.id, row.token_ids, row.log_probs, Finish.PAUSED) for row in rows]

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self.version = None
        targets = stored_tensors(self._model)
        for name, tensor in weights:
            targets.pop(name).copy_(tensor)
        require_all_loaded(set(targets))
        self.version = version

    def sleep(self) -> None:
        self.version = None
        self._move_weights(torch.device("meta"))

    def wake(self, part: Part) -> None:
        if part == "weights":
            self._move_weights(self._device)

    def _move_weights(self, device: torch.device) -> None:
        # Swapping contents keeps tied parameters tied.
        for parameter in self._model.parameters():
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.empty_like(parameter, device=device), False))

    def _admit(self) -> None:
        """Start a wave once it is as large as all that runs, or takes all that wait."""
        running = [row.request for decode_batch in self._decode_batches for row in decode_batch.rows]
        room, enough = self._max_rows - len(running), min(len(self._waiting), len(running))
        if not self._waiting or room < enough:
            return
        sampling = next(iter(self._waiting.values())).sampling
        candidates = [request for request in self._waiting.values() if request.sampling == sampling][:room]
        fitting = bisect.bisect_right(
            range(1, len(candidates) + 1), self.working_bytes, key=lambda n: self._bytes(running, candidates[:n])
        )
        if running and fitting < min(enough, len(candidates)):
            return
        requests = candidates[: max(fitting, 1)]
        for request in requests:
            del self._waiting[request.id]
        self._decode_batches.append(DecodeBatch(self._model, self._device, requests, self._chunk(requests)))

    def _chunk(self, requests: list[Request]) -> int | None:
        """The tokens of one prefill pass. Images and recurrent states need their prompts whole."""
        is_whole = self._model._is_stateful or any(request.image_inputs for request in requests)
        return None if is_whole else self._prefill_tokens

    def _bytes(self, running: list[Request], new: list[Request]) -> float:
        """The most that these can need together, if every response runs to its limit."""
        requests = running + new
        width = max(len(one.prompt_ids) for one in requests) + max(one.max_tokens for one in requests)
        distinct = {prompt_key(request): request for request in new}.values()
        prefill = len(distinct) * max(len(request.prompt_ids) for request in new)
        prefill += PATCHES_PER_TOKEN * sum(
            len(image_input.places) for one in distinct for image_input in one.image_inputs
        )
        return self._memory.total(len(requests), width, min(prefill, self._chunk(new) or prefill))
