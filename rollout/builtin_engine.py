"""A batched, KV-cached engine on transformers, for machines without vLLM."""

import inspect
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

from rollout.batch import Array, Finish
from rollout.decode_attention import use_decode_attention
from rollout.engine import Completion, Part, Request, require_all_loaded, require_weights
from rollout.sampler import draw_tokens
from rollout.skeleton import stored_tensors
from rollout.vision import positions, run_backbone, vision_tower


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


def _prompt_columns(request: Request) -> tuple[Array, Array, Array]:
    """Ids, mask and positions."""
    length = len(request.prompt_ids)
    return np.array(request.prompt_ids), np.ones(length, dtype=int), positions(length, request.pictures)


class _Wave:
    """Requests that share one left-padded cache. Equal prompts are computed once."""

    def __init__(self, model: Any, device: torch.device, requests: list[Request]) -> None:
        self._model = model
        self.rows = [_Row(request, random.Random(request.seed)) for request in requests]
        keys = [(request.prompt_ids, *(picture.digest for picture in request.pictures)) for request in requests]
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
        self._pictures = [
            replace(picture, places=picture.places + (slot + 1) * width - len(request.prompt_ids))
            for slot, request in enumerate(distinct.values())
            for picture in request.pictures
        ]
        self._cache: Any = None
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}

    def advance(self) -> None:
        has_grids = any(picture.grid for picture in self._pictures)
        inputs = {
            "input_ids": self._inputs,
            "attention_mask": self._mask,
            "position_ids": self._positions.transpose(0, 1) if has_grids else self._positions[:, 0],
            "past_key_values": self._cache,
            "use_cache": True,
        }
        if vision_tower(self._model):
            output = run_backbone(self._model, self._pictures, **inputs)
            logits = self._model.get_output_embeddings()(output.last_hidden_state[:, -1])
        else:
            output = self._model(**inputs, **self._options)
            logits = output.logits[:, -1]
        self._cache, self._pictures = output.past_key_values, []
        self._positions = self._positions.amax((1, 2), keepdim=True) + 1
        if self._slots != list(range(len(logits))):
            logits = logits[self._follow_slots()]
        uniforms = torch.tensor([row.random.random() for row in self.rows], dtype=torch.float64)
        tokens, log_probs = draw_tokens(logits, self.rows[0].request.sampling, uniforms)
        for row, token, log_prob in zip(self.rows, tokens.tolist(), log_probs.tolist(), strict=True):
            row.token_ids.append(token)
            row.log_probs.append(log_prob)
        self._inputs = tokens[:, None]
        self._mask = pad(self._mask, (0, 1), value=1)

    def drop(self, ids: set[int]) -> None:
        kept = [index for index, row in enumerate(self.rows) if row.request.id not in ids]
        if len(kept) < len(self.rows):
            self.rows = [self.rows[index] for index in kept]
            self._slots = [self._slots[index] for index in kept]
            if kept:
                index = self._follow_slots()
                self._inputs = self._inputs[index]

    def absorb(self, other: "_Wave") -> bool:
        """Each wave costs a forward pass per step, so turns that arrive one by one join a running wave."""
        is_plain = all(type(layer) is DynamicLayer for layer in self._cache.layers)
        if not is_plain or other.rows[0].request.sampling != self.rows[0].request.sampling:
            return False
        width = int(max(wave._mask.sum(-1).max() for wave in (self, other)))

        def stacked(parts: list[Tensor], size: int, inner: tuple[int, ...] = ()) -> Tensor:
            return torch.cat([pad(part, (*inner, size - part.shape[1 + len(inner) // 2], 0)) for part in parts])

        for own, theirs in zip(self._cache.layers, other._cache.layers, strict=True):
            own.keys = stacked([own.keys, theirs.keys], width - 1, (0, 0))
            own.values = stacked([own.values, theirs.values], width - 1, (0, 0))
        self._mask = stacked([self._mask, other._mask], width)
        self._inputs, self._positions = (
            torch.cat([self._inputs, other._inputs]),
            torch.cat([self._positions, other._positions]),
        )
        self.rows += other.rows
        self._slots = list(range(len(self.rows)))
        return True

    def _follow_slots(self) -> Tensor:
        """Give each row a line of the cache to itself, and free the lines that no row uses."""
        index = torch.tensor(self._slots, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask, self._positions = self._mask[index], self._positions[index]
        self._slots = list(range(len(self.rows)))
        return index


class BuiltinEngine:
    uses_checkpoint_names = False

    def __init__(self, skeleton: Any, device: torch.device, max_rows: int) -> None:
        self.version: int | None = None
        self._model = skeleton.eval().requires_grad_(False)
        use_decode_attention(skeleton)
        self._device = device
        self._max_rows = max_rows
        self._waiting: dict[int, Request] = {}
        self._waves: list[_Wave] = []
        for buffer in skeleton.buffers():
            buffer.data = buffer.to(device)
        self.wake("weights")

    def add(self, request: Request) -> None:
        require_weights(self)
        self._waiting[request.id] = request

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        self._admit()
        ended = []
        for wave in self._waves:
            wave.advance()
            ended += [
                Completion(row.request.id, row.token_ids, row.log_probs, finish)
                for row in wave.rows
                if (finish := row.finish) is not None
            ]
        self.abort([completion.id for completion in ended])
        self._waves[1:] = [wave for wave in self._waves[1:] if not self._waves[0].absorb(wave)]
        return ended

    @torch.inference_mode()
    def abort(self, ids: Sequence[int]) -> list[Completion]:
        wanted = set(ids)
        rows = [
            row
            for wave in self._waves
            for row in wave.rows
            if row.request.id in wanted and row.request.sampling.may_pause
        ]
        for request_id in ids:
            self._waiting.pop(request_id, None)
        for wave in self._waves:
            wave.drop(wanted)
        self._waves = [wave for wave in self._waves if wave.rows]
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
        """Start a wave once it can be large, or takes all that wait."""
        room = self._max_rows - sum(len(wave.rows) for wave in self._waves)
        if self._waiting and room >= min(len(self._waiting), (self._max_rows + 1) // 2):
            sampling = next(iter(self._waiting.values())).sampling
            requests = [request for request in self._waiting.values() if request.sampling == sampling][:room]
            for request in requests:
                del self._waiting[request.id]
            self._waves.append(_Wave(self._model, self._device, requests))
