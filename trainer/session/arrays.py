"""Turn the lists and tensors that a session's caller gives into checked arrays."""

from typing import Any

import numpy as np
import torch

from config.errors import UserError, first_line
from rollout.batch import Array

IGNORED_LABEL = -100
"""The label with which transformers leaves a token out of its loss."""


def number_array(name: str, values: Any) -> Array:
    """Return a list, an array or a tensor as an array of booleans, integers or floats."""
    try:
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu()
            values = values.float() if values.is_floating_point() else values  # NumPy has no bf16.
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{name} is no array of numbers ({first_line(error)}). Give a list or an array."
        ) from None
    if array.dtype.kind not in "biuf":
        found = "text" if array.dtype.kind in "US" else "something other than numbers"
        raise UserError(f"{name} holds {found}. Give numbers, and token ids in place of text.")
    return array


def token_list(name: str, values: Any, vocab_size: int) -> Array:
    """Return a flat list of token ids, which may be empty."""
    ids = number_array(name, values)
    if ids.ndim != 1:
        raise UserError(f"{name} has the shape {ids.shape}. Give a flat list of token ids.")
    return token_array(name, ids, vocab_size)


def token_array(name: str, ids: Array, vocab_size: int) -> Array:
    """Return token ids of any shape as int64."""
    if ids.size and ids.dtype.kind not in "iu":  # NumPy takes an empty list for one of floats.
        raise UserError(f"{name} has the type {ids.dtype}. Give token ids as integers.")
    if len(unknown := ids[(ids < 0) | (ids >= vocab_size)]):
        cure = "Use this model's tokenizer."
        if unknown[0] == IGNORED_LABEL:
            cure = "To leave tokens of a row out, use the column mask."
        raise UserError(
            f"{name} has the id {unknown[0]}, but the model's ids run from 0 to {vocab_size - 1}. "
            f"{cure}"
        )
    return ids.astype(np.int64)
