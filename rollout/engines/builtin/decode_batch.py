"""Requests of the built-in engine that share one cache and one forward pass per token."""

import inspect
import random
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

from rollout.batch import Array, Finish
from rollout.engines.base import Request
from rollout.engines.builtin.sampling import sample_tokens
from rollout.models.vision import positions, run_backbone, vision_tower


@dataclass
class _Row:
    request: Request
    random: random.Random
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    @property
    def finish(self) -> Finish | None:
        sampling = self.request.sampling
        if self.token_ids[-1] in sampling.stop_ids:
            return Finish.STOP
        return Finish.LENGTH if len(self.token_ids) >= self.request.max_tokens else None


def prompt_key(request: Request) -> tuple[Any, ...]:
    return request.prompt_ids, *(image_input.digest for image_input in request.image_inputs)


def _prompt_columns(request: Request) -> tuple[Array, Array, Array]:
    """Ids, mask and positions."""
    length = len(request.prompt_ids)
    return np.array(request.prompt_ids), np.ones(length, dtype=int), positions(length, request.image_inputs)


class DecodeBatch:
    """Requests that share one left-padded cache. Equal prompts are computed once."""

    def __init__(self, model: Any, device: torch.device, requests: list[Request], prefill_tokens: int | None) -> None:
        """The prompts go through the model `prefill_tokens` at a time, or whole if that is None."""
        self._model = model
        self.rows = [_Row(request, random.Random(request.seed)) for request in requests]
        keys = list(map(prompt_key, requests))
        distinct = dict(zip(keys, requests, strict=True))
        slots = {key: slot for slot, key in enumerate(distinct)}
        self._slots = [slots[key] for key in keys]
        width = max(len(request.prompt_ids) for request in requests)
        self._inputs, self._mask, self._positions = (
            torch.tensor(
                np.stack([np.pad(row, [(0, 0)] * (row.ndim - 1) + [(width - row.shape[-1], 0)]) for row in rows]),
                device=device,
            )
            for rows in zip(*map(_prompt_columns, distinct.values()), strict=True)
        )
        self._image_inputs = [
            replace(image_input, places=image_input.places + (slot + 1) * width - len(request.prompt_ids))
            for slot, request in enumerate(distinct.values())
            for image_input in request.image_inputs
        ]
        self._columns_per_pass = max(1, prefill_tokens // len(distinct)) if prefill_tokens else width
        self._cache: Any = None
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}

    def advance(self) -> None:
        """Give each row its next token."""
        width = self._inputs.shape[1]
        for start in range(0, width, self._columns_per_pass):
            logits = self._forward(slice(start, min(start + self._columns_per_pass, width)))
        self._positions = self._positions.amax((1, 2), keepdim=True) + 1
        if self._slots != list(range(len(logits))):
            logits = logits[self._follow_slots()]
        uniforms = torch.tensor([row.random.random() for row in self.rows], dtype=torch.float64)
        tokens, log_probs = sample_tokens(logits, self.rows[0].request.sampling, uniforms)
        for row, token, log_prob in zip(self.rows, tokens.tolist(), log_probs.tolist(), strict=True):
            row.token_ids.append(token)
            row.log_probs.append(log_prob)
        self._inputs = tokens[:, None]
        self._mask = pad(self._mask, (0, 1), value=1)

    def _forward(self, columns: slice) -> Tensor:
        """Adds these columns of the inputs to the cache, and returns the logits of the last."""
        has_grids = any(image_input.grid for image_input in self._image_inputs)
        own_positions, cached = self._positions[..., columns], self._mask.shape[1] - self._inputs.shape[1]
        inputs = {
            "input_ids": self._inputs[:, columns],
            "attention_mask": self._mask[:, : cached + columns.stop],
            "position_ids": own_positions.transpose(0, 1) if has_grids else own_positions[:, 0],
            "past_key_values": self._cache,
            "use_cache": True,
        }
        if vision_tower(self._model):
            output = run_backbone(self._model, self._image_inputs, **inputs)
            logits = self._model.get_output_embeddings()(output.last_hidden_state[:, -1])
        else:
            output = self._model(**inputs, **self._options)
            logits = output.logits[:, -1]
        self._cache, self._image_inputs = output.past_key_values, []
        return logits

    def drop(self, ids: set[int]) -> None:
        kept = [index for index, row in enumerate(self.rows) if row.request.id not in ids]
        if len(kept) < len(self.rows):
            self.rows = [self.rows[index] for index in kept]
            self._slots = [self._slots[index] for index in kept]
            if kept:
                index = self._follow_slots()
                self._inputs = self._inputs[index]
                self._trim()

    def absorb(self, other: "DecodeBatch") -> bool:
        """Each wave costs a forward pass per step, so turns that arrive one by one join a running wave."""
        if not self._has_plain_cache() or other.rows[0].request.sampling != self.rows[0].request.sampling:
            return False
        width = max(decode_batch._mask.shape[1] for decode_batch in (self, other))

        def stacked(parts: list[Tensor], size: int, inner: tuple[int, ...] = ()) -> Tensor:
            return torch.cat([pad(part, (*inner, size - part.shape[1 + len(inner) // 2], 0)) for part in parts])

        for own, theirs in zip(self._cache.layers, other._cache.layers, strict=True):
            own.keys = stacked([own.keys, theirs.keys], width - 1, (0, 0))
            own.values = stacked([own.values, theirs.values], width - 1, (0, 0))
            theirs.keys = theirs.values = None  # Otherwise the whole of their cache would exist twice.
        self._mask = stacked([self._mask, other._mask], width)
        self._inputs, self._positions = (
            torch.cat([self._inputs, other._inputs]),
            torch.cat([self._positions, other._positions]),
        )
        self.rows += other.rows
        self._slots = list(range(len(self.rows)))
        return True

    def _has_plain_cache(self) -> bool:
        return self._cache is not None and all(type(layer) is DynamicLayer for layer in self._cache.layers)

    def _trim(self) -> None:
        """Cut off the columns that are now padding in every row."""
        longest = max(len(row.request.prompt_ids) + len(row.token_ids) for row in self.rows)
        if (unused := self._mask.shape[1] - longest) and self._has_plain_cache():
            self._mask = self._mask[:, unused:]
            for layer in self._cache.layers:
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]

    def _follow_slots(self) -> Tensor:
        """Give each row a line of the cache to itself, and free the lines that no row uses."""
        index = torch.tensor(self._slots, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask, self._positions = self._mask[index], self._positions[index]
        self._slots = list(range(len(self.rows)))
        return index
