"""Convert between logits and bitmaps of the vocabulary, on the device that holds the logits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Bitmaps are padded to this many bits, so that they can be viewed as integers of any size.
PADDING_BITS = 64


def kept_bitmaps(logits: Tensor) -> Tensor:
    """Return, as bytes, a bit for each logit that is set unless the logit is minus infinity."""
    is_kept = pad(logits != -torch.inf, (0, -logits.shape[1] % PADDING_BITS))
    bits = is_kept.view(torch.uint8).unflatten(1, (-1, 8)) << _bit_numbers(logits.device)
    return bits.sum(-1, dtype=torch.uint8)


def is_left_out(bitmaps: Tensor, vocab_size: int) -> Tensor:
    """Return for each row of bytes and each token whether its bit is clear."""
    bits = bitmaps[:, :, None] & (1 << _bit_numbers(bitmaps.device))
    return bits.flatten(1)[:, :vocab_size] == 0


def _bit_numbers(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)
