"""The update as stock transformers does it: padded rows, fp32 weights, autocast and fused AdamW."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.gpu.machine import device
from rollout.batch import Batch


class StockUpdate:
    """Prompts have one length and padding is on the right, so the fast, maskless kernel runs."""

    def __init__(self, folder: Path, batch: Batch, dtype: torch.dtype) -> None:
        self.model = (
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device()).train()
        )
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=0, fused=True)
        self._dtype = dtype
        self._loss: Callable[..., Tensor] = _loss
        prompts = torch.tensor(
            np.stack([batch.prompts[group_id].token_ids for group_id in batch.groups])
        )
        self._ids = torch.cat([prompts, _padded(batch, batch.token_ids)], dim=1).long().to(device())
        self._weights = _padded(batch, batch.advantages / len(batch.mask)).to(device())

    def compile(self) -> None:
        """Block by block, with the loss. All micro-batches have one shape."""
        for block in self.model.model.layers:
            block.compile(dynamic=False)
        self._loss = torch.compile(_loss, dynamic=False)

    def micro_batch_sizes(self, most_tokens: int) -> Iterator[int]:
        """In rows, from the largest down. Each divides the batch."""
        rows, width = self._ids.shape
        return (
            size
            for size in range(rows, 0, -1)
            if rows % size == 0 and (size * width <= most_tokens or size == 1)
        )

    def backward(self, rows: int, scale: float = 1) -> None:
        self.model.zero_grad()
        for ids, weights in zip(self._ids.split(rows), self._weights.split(rows), strict=True):
            with torch.autocast(device(), self._dtype, enabled=self._dtype != torch.float32):
                output = self.model(ids[:, :-1], use_cache=False, logits_to_keep=weights.shape[1])
            self._loss(output.logits, ids[:, -weights.shape[1] :], weights * scale).backward()

    def step(self, rows: int) -> None:
        self.backward(rows)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()

    def gradient(self, scale: float = 1) -> dict[str, Tensor]:
        self.backward(1, scale)
        return {
            name: parameter.grad.div_(scale) for name, parameter in self.model.named_parameters()
        }


def _loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
    )
    return (losses * weights.flatten()).sum()


def _padded(batch: Batch, column: Any) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(row) for row in batch.split(column)], batch_first=True
    )
