"""The built-in engine's prefix cache: the keys and values of earlier prompts, in host memory."""

import hashlib
import itertools
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from rollout.batch import Array
from rollout.engines.base import Request

BLOCK_TOKENS = 8


class Block(NamedTuple):
    """What a model has computed for `BLOCK_TOKENS` consecutive tokens."""

    states: Tensor
    """The keys and values of all layers side by side, as [tokens, numbers]."""
    choices: Array | None
    """The experts that each token went to, if they are recorded."""


class PrefixCache:
    """Blocks of tokens, found by their request's adapter and all tokens up to their end.

    The least recently used are dropped first.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._blocks: OrderedDict[bytes, Block] = OrderedDict()
        self._shapes: list[tuple[int, int]] = []
        """The heads and head size of each layer's keys and then its values."""

    def clear(self) -> None:
        self._blocks.clear()

    def cached_tokens(self, request: Request, end: int | None = None) -> int:
        """Return the length of the longest cached prefix of a prompt, or of its part to `end`."""
        cached = itertools.takewhile(self._blocks.__contains__, _block_keys(request, end))
        return BLOCK_TOKENS * sum(1 for _ in cached)

    def store(
        self, request: Request, cache: DynamicCache, slot: int, choices: Array | None
    ) -> None:
        """Keep the whole blocks of a prompt, which fills the last columns of a cache's slot."""
        tensors = [
            tensor[slot, :, -len(request.prompt_ids) :]
            for keys, values, _ in cache
            for tensor in (keys, values)
        ]
        self._shapes = [(tensor.shape[0], tensor.shape[2]) for tensor in tensors]
        max_blocks = int(
            self._max_bytes // (BLOCK_TOKENS * sum(tensor[:, 0].nbytes for tensor in tensors))
        )
        keys, start = list(_block_keys(request))[:max_blocks], self.cached_tokens(request)
        new = slice(start, BLOCK_TOKENS * len(keys))
        states = torch.cat(
            [tensor[:, new].cpu().transpose(0, 1).flatten(1) for tensor in tensors], dim=1
        )
        for key, offset in zip(keys[start // BLOCK_TOKENS :], itertools.count(0, BLOCK_TOKENS)):
            own_choices = (
                None if choices is None else choices[new][offset : offset + BLOCK_TOKENS].copy()
            )
            # Each block is a copy, since a view would keep all of its prompt's states alive.
            self._blocks[key] = Block(states[offset : offset + BLOCK_TOKENS].clone(), own_choices)
        # A block is of no use without those before it, so they must outlive it.
        for key in reversed(keys):
            self._blocks.move_to_end(key)
        while len(self._blocks) > max_blocks:
            self._blocks.popitem(last=False)

    def restore(
        self, requests: Sequence[Request], lengths: list[int], device: torch.device
    ) -> DynamicCache:
        """Return a left-padded cache with a slot for each prompt, filled to its given length."""
        sizes, width = [heads * size for heads, size in self._shapes], max(lengths)
        example = next(iter(self._blocks.values())).states
        states = example.new_zeros(len(requests), width, sum(sizes))
        for slot, (request, length) in enumerate(zip(requests, lengths, strict=True)):
            if length:
                blocks = self._first_blocks(request, length)
                states[slot, -length:] = torch.cat([block.states for block in blocks])[:length]
        parts = zip(states.split(sizes, dim=-1), self._shapes, strict=True)
        tensors = (part.unflatten(-1, shape).transpose(1, 2).to(device) for part, shape in parts)
        # Zipping one iterator with itself pairs each layer's keys with its values.
        return DynamicCache(zip(tensors, tensors, strict=True))

    def choices(self, request: Request, length: int) -> list[Array]:
        """Return the recorded experts of that many first tokens, in one array or in none."""
        arrays = [
            block.choices
            for block in self._first_blocks(request, length)
            if block.choices is not None
        ]
        return [np.concatenate(arrays)[:length]] if arrays else []

    def _first_blocks(self, request: Request, length: int) -> list[Block]:
        return [
            self._blocks[key]
            for key in itertools.islice(_block_keys(request), -(-length // BLOCK_TOKENS))
        ]


def _block_keys(request: Request, length: int | None = None) -> Iterator[bytes]:
    """Yield a hash of the adapter and the prompt up to the end of each whole block."""
    tokens = np.array(request.prompt_ids[:length], dtype=np.int32)
    adapter = hashlib.blake2b(os.fsencode(request.sampling.adapter or "")).digest()
    digest = hashlib.blake2b(adapter, digest_size=16)
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        digest.update(tokens[end - BLOCK_TOKENS : end].tobytes())
        yield digest.digest()
