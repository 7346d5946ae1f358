"""A batch of the built-in engine's requests, with one KV cache and one forward pass per token."""

import inspect
import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

from rollout.batch import Array, Finish
from rollout.engines.base import Request
from rollout.engines.builtin.adapters import RowAdapters
from rollout.engines.builtin.prefix_cache import PrefixCache
from rollout.engines.builtin.sampling import sample_next
from rollout.engines.grammars import Grammars
from rollout.engines.running import RunningRequest
from rollout.models.experts import ChoiceRecorder
from rollout.models.specs import spec_of
from rollout.models.vision import positions, run_backbone


class _Row(RunningRequest):
    """A running request with its random generator."""

    def __init__(self, request: Request, grammars: Grammars | None) -> None:
        super().__init__(request, grammars.guide(request) if grammars else None)
        self.random = random.Random(request.seed)
        for _ in range(request.resumed_tokens if request.keeps_seed else 0):
            self.random.random()

    @property
    def finish(self) -> Finish | None:
        token_ids = self.tokens.token_ids
        if self.error or token_ids[-1] in self.request.sampling.stop_ids:
            return Finish.STOP
        return Finish.LENGTH if len(token_ids) >= self.request.max_tokens else None


def prompt_key(request: Request) -> tuple[Any, ...]:
    """Return a key that is equal for requests with the same adapter, prompt and images."""
    images = (image_input.digest for image_input in request.image_inputs)
    return request.sampling.adapter, request.prompt_ids, *images


def is_plain(cache: Any) -> bool:
    """Return whether a KV cache holds every token in every layer, with no window or state."""
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def _stack_left_padded(rows: list[Array], device: torch.device) -> Tensor:
    """Stack arrays after padding their last dimension on the left with zeros."""
    return _concat_left_padded([torch.tensor(row)[None] for row in rows], dim=-1).to(device)


def _concat_left_padded(parts: list[Tensor], dim: int) -> Tensor:
    """Concatenate the rows of tensors after padding the negative `dim` on the left with zeros."""
    width = max(part.shape[dim] for part in parts)
    later_dims = (0, 0) * (-dim - 1)
    return torch.cat([pad(part, (*later_dims, width - part.shape[dim], 0)) for part in parts])


class DecodeBatch:
    """A batch of requests that share one left-padded KV cache. Equal prompts are prefilled once."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        requests: list[Request],
        prefill_tokens: int | None,
        adapters: RowAdapters,
        grammars: Grammars | None = None,
    ) -> None:
        """Prepare a prefill in chunks of `prefill_tokens`, or in one pass if that is None."""
        self._model, self._adapters = model, adapters
        self.rows = [_Row(request, grammars) for request in requests]
        keys = list(map(prompt_key, requests))
        distinct = dict(zip(keys, requests, strict=True))
        slots = {key: slot for slot, key in enumerate(distinct)}
        self._slots = [slots[key] for key in keys]
        """Each row's index in the cache. Equal prompts share one slot until the prefill is over."""
        prompts = [np.array(request.prompt_ids) for request in distinct.values()]
        prompt_positions = [
            positions(len(request.prompt_ids), request.image_inputs)
            for request in distinct.values()
        ]
        self._inputs = _stack_left_padded(prompts, device)
        self._mask = _stack_left_padded([np.ones_like(prompt) for prompt in prompts], device)
        self._positions = _stack_left_padded(prompt_positions, device)
        width = self._inputs.shape[1]
        # An image's places index the flattened inputs, in which each prompt ends its row.
        self._image_inputs = [
            replace(
                image_input,
                places=image_input.places + (slot + 1) * width - len(request.prompt_ids),
            )
            for slot, request in enumerate(distinct.values())
            for image_input in request.image_inputs
        ]
        self._chunk_width = max(1, prefill_tokens // len(distinct)) if prefill_tokens else width
        self._cache: Any = None
        takes_option = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if takes_option else {}

    def prefill(self, recorder: ChoiceRecorder | None, prefixes: PrefixCache | None) -> Tensor:
        """Run the model on what `prefixes` lacks of the prompts, and return each slot's logits."""
        if not prefixes or self._image_inputs:  # Equal tokens can stand for different images.
            return self._run_inputs(recorder)
        self._restore(prefixes)
        logits = self._run_inputs(recorder)
        if self._has_plain_cache():
            for slot, row in enumerate(self._row_of_each_slot()):
                choices = np.concatenate(row.routed_experts) if recorder else None
                prefixes.store(row.request, self._cache, slot, choices)
        return logits

    def advance(
        self, recorder: ChoiceRecorder | None, prefixes: PrefixCache | None, version: int
    ) -> None:
        """Sample the next token of each row, from weights of this version.

        The first call runs the prefill.
        """
        logits = (
            self.prefill(recorder, prefixes) if self._cache is None else self._run_inputs(recorder)
        )
        # After an image, positions differ by axis. Text goes on from the largest.
        self._positions = self._positions.amax((1, 2), keepdim=True) + 1
        # Rows with equal prompts part here, before their first tokens.
        if self._slots != list(range(len(logits))):
            logits = logits[self._reorder_cache()]
        # Each row draws from its own generator, so its tokens do not depend on its batch.
        uniforms = torch.tensor([row.random.random() for row in self.rows], dtype=torch.float64)
        self._inputs = sample_next(logits, self.rows, uniforms, version)[:, None]
        self._mask = pad(self._mask, (0, 1), value=1)

    def _restore(self, prefixes: PrefixCache) -> None:
        """Move the columns that every prompt has cached from the inputs to the cache.

        The last gives the logits.
        """
        requests = [row.request for row in self._row_of_each_slot()]
        uncached = max(len(one.prompt_ids) - prefixes.cached_tokens(one, -1) for one in requests)
        if uncached < self._inputs.shape[1]:
            lengths = [max(len(request.prompt_ids) - uncached, 0) for request in requests]
            self._cache = prefixes.restore(requests, lengths, self._mask.device)
            self._inputs = self._inputs[:, -uncached:]
            self._positions = self._positions[..., -uncached:]
            for row, slot in zip(self.rows, self._slots, strict=True):
                row.routed_experts += prefixes.choices(requests[slot], lengths[slot])

    def _row_of_each_slot(self) -> list[_Row]:
        return list(dict(zip(self._slots, self.rows, strict=True)).values())

    def _run_inputs(self, recorder: ChoiceRecorder | None) -> Tensor:
        """Add the inputs to the cache, a chunk at a time, and return the last column's logits."""
        self._adapters.select(row.request.sampling.adapter for row in self._row_of_each_slot())
        width, choices = self._inputs.shape[1], []
        for start in range(0, width, self._chunk_width):
            logits = self._forward(slice(start, min(start + self._chunk_width, width)))
            if recorder:
                choices.append(recorder.stacked().unflatten(0, (len(logits), -1)))
        if choices:
            by_slot = torch.cat(choices, dim=1).cpu().numpy()
            for row, slot in zip(self.rows, self._slots, strict=True):
                row.routed_experts.append(by_slot[slot, -len(row.request.prompt_ids) :])
        return logits

    def _forward(self, columns: slice) -> Tensor:
        """Add these columns of the inputs to the cache, and return the logits of the last one."""
        has_grids = any(image_input.grid for image_input in self._image_inputs)
        position_ids = self._positions[..., columns]
        cached = self._mask.shape[1] - self._inputs.shape[1]
        inputs = {
            "input_ids": self._inputs[:, columns],
            "attention_mask": self._mask[:, : cached + columns.stop],
            "position_ids": position_ids.transpose(0, 1) if has_grids else position_ids[:, 0],
            "past_key_values": self._cache,
            "use_cache": True,
        }
        if spec_of(self._model.config).language_model:
            output = run_backbone(self._model, self._image_inputs, **inputs)
            logits = self._model.get_output_embeddings()(output.last_hidden_state[:, -1])
            cap = getattr(self._model.config.get_text_config(), "final_logit_softcapping", None)
            if cap:
                logits = cap * (logits.float() / cap).tanh()
        else:
            output = self._model(**inputs, **self._options)
            logits = output.logits[:, -1]
        # The images belong to the prefill, and are dropped after it.
        self._cache, self._image_inputs = output.past_key_values, []
        return logits

    def drop(self, ids: set[int]) -> None:
        """Remove the requests with these ids, and free their part of the cache."""
        kept = [index for index, row in enumerate(self.rows) if row.request.id not in ids]
        if len(kept) < len(self.rows):
            self.rows = [self.rows[index] for index in kept]
            self._slots = [self._slots[index] for index in kept]
            if kept:
                self._inputs = self._inputs[self._reorder_cache()]
                self._trim_padding()

    def try_merge(self, other: "DecodeBatch") -> bool:
        """Take over the rows of `other` if the caches allow it, and say whether they did.

        Each batch costs a forward pass per step, so turns that arrive one by one should join a
        running batch.
        """
        if not self._has_plain_cache():
            return False
        for layer, other_layer in zip(self._cache.layers, other._cache.layers, strict=True):
            layer.keys = _concat_left_padded([layer.keys, other_layer.keys], dim=-2)
            layer.values = _concat_left_padded([layer.values, other_layer.values], dim=-2)
            # Otherwise all of the other cache would exist twice.
            other_layer.keys = other_layer.values = None
        self._mask = _concat_left_padded([self._mask, other._mask], dim=-1)
        self._inputs = torch.cat([self._inputs, other._inputs])
        self._positions = torch.cat([self._positions, other._positions])
        self.rows += other.rows
        self._slots = list(range(len(self.rows)))
        return True

    def _has_plain_cache(self) -> bool:
        return self._cache is not None and is_plain(self._cache)

    def _trim_padding(self) -> None:
        """Cut off the columns that are now padding in every row."""
        longest = max(len(row.request.prompt_ids) + len(row.tokens.token_ids) for row in self.rows)
        unused = self._mask.shape[1] - longest
        if unused and self._has_plain_cache():
            self._mask = self._mask[:, unused:]
            for layer in self._cache.layers:
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]

    def _reorder_cache(self) -> Tensor:
        """Give each row a slot of its own, free the others, and return each row's old slot."""
        index = torch.tensor(self._slots, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask, self._positions = self._mask[index], self._positions[index]
        self._slots = list(range(len(self.rows)))
        return index
