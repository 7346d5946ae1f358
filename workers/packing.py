"""Lay a micro-batch out as one line of tokens, in which each prompt stands once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.batch import Array, Batch


class Segments:
    """A prompt attends to itself. A response attends to its prompt and itself: its keys outnumber its queries."""

    def __init__(self, query_lengths: list[int], keys: list[Array], device: torch.device) -> None:
        self.query_lengths = query_lengths
        self.key_lengths = [len(own) for own in keys]
        self.key_index = torch.from_numpy(np.concatenate(keys)).to(device)
        self.query_offsets = torch.tensor(np.cumsum([0, *query_lengths]), dtype=torch.int32, device=device)
        self.key_offsets = torch.tensor(np.cumsum([0, *self.key_lengths]), dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Packed:
    input_ids: Tensor
    position_ids: Tensor
    segments: Segments
    predictors: Tensor
    """The places in the line that predict a trained token, ascending and each once."""
    predictor_of: Tensor
    """For each trained token in row order, its index in `predictors`. On the CPU."""
    targets: Tensor
    mask: Tensor
    """Over all response tokens in row order: which are trained."""

    def unpack(self, per_target: Tensor) -> Tensor:
        """One value per response token, and zero where the token is not trained."""
        return per_target.new_zeros(len(self.mask)).masked_scatter(self.mask, per_target)


def pack(batch: Batch, device: torch.device) -> Packed:
    """A single row comes out as its prompt followed by its response, which any attention can run."""
    pieces, positions, keys, predictors = [], [], [], []
    prompt_places: dict[int, Array] = {}
    end = 0

    def append(token_ids: Array, context: Array) -> Array:
        nonlocal end
        places = np.arange(end, end + len(token_ids))
        end += len(token_ids)
        if len(token_ids):
            pieces.append(token_ids)
            positions.append(np.arange(len(token_ids)) + len(context))
            keys.append(np.concatenate([context, places]))
        return places

    for draw, response in zip(batch.groups.tolist(), batch.split(batch.token_ids), strict=True):
        if draw not in prompt_places:
            prompt_places[draw] = append(batch.prompts[draw].token_ids, np.arange(0))
        # The last token predicts nothing, so it is not an input.
        places = append(response[:-1], prompt_places[draw])
        predictors.append(np.concatenate([prompt_places[draw][-1:], places])[: len(response)])
    unique, predictor_of = np.unique(np.concatenate(predictors)[batch.mask], return_inverse=True)

    def tensor(values: Array) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=device)

    return Packed(
        input_ids=tensor(np.concatenate(pieces))[None],
        position_ids=tensor(np.concatenate(positions))[None],
        segments=Segments([len(piece) for piece in pieces], keys, device),
        predictors=tensor(unique),
        predictor_of=torch.from_numpy(predictor_of),
        targets=tensor(batch.token_ids[batch.mask]),
        mask=torch.tensor(batch.mask, device=device),
    )
