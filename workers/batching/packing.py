"""Lay a micro-batch out as one line of tokens, in which each prompt stands once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.batch import Array, Batch, ImageInput
from rollout.models.vision import positions
from rollout.transfer import to_device

NOWHERE = np.arange(0)


class Segments:
    """A prompt attends to itself. A response attends to its prompt and itself: its keys outnumber its queries."""

    def __init__(self, query_lengths: list[int], keys: list[Array], device: torch.device) -> None:
        self.group: Any = None
        """The ranks that share the line, if several do."""
        self.query_lengths = query_lengths
        self.key_lengths = [len(own) for own in keys]
        self.key_index = to_device(np.concatenate(keys), device)
        self.query_offsets = to_device(np.cumsum([0, *query_lengths]), device, torch.int32)
        self.key_offsets = to_device(np.cumsum([0, *self.key_lengths]), device, torch.int32)


@dataclass(frozen=True)
class Packed:
    input_ids: Tensor
    position_ids: Tensor
    segments: Segments
    predictors: Array
    """For each trained token in row order, the place in the line that predicts it."""
    targets: Tensor
    trained: Tensor
    """The indices of the trained tokens among all `response_tokens`, in row order."""
    response_tokens: int
    image_inputs: list[ImageInput]
    """With their places in the line."""
    own_targets: Tensor | None = None
    """For a rank's slice of a line: the indices of its `targets` among the line's `line_targets`."""
    line_targets: int = 0

    def unpack(self, per_target: Tensor) -> Tensor:
        """One value per response token, and zero where the token is not trained."""
        return per_target.new_zeros(self.response_tokens).index_copy(0, self.trained, per_target)

    def at_predictors(self, per_place: Tensor) -> Tensor:
        """From one row for each place in the line, one for each trained token."""
        return per_place.index_select(0, to_device(self.predictors, per_place.device))


class _Line:
    """Grows by one segment at a time."""

    def __init__(self) -> None:
        self.token_ids: list[Array] = []
        self.positions: list[Array] = []
        self.keys: list[Array] = []
        self._end = 0

    def append(self, token_ids: Array, context: Array, image_inputs: Sequence[ImageInput] = ()) -> Array:
        """Returns the places of the context and then of the new tokens."""
        places = np.concatenate([context, np.arange(self._end, self._end + len(token_ids))])
        self._end += len(token_ids)
        if len(token_ids):
            self.token_ids.append(token_ids)
            self.positions.append(positions(len(places), image_inputs)[:, len(context) :])
            self.keys.append(places)
        return places


def pack(batch: Batch, device: torch.device) -> Packed:
    """A single row without restarts comes out as its prompt followed by its response, which any attention can run."""
    line, predictors, image_inputs = _Line(), [], []
    prompt_places: dict[int, Array] = {}
    restarts = [[]] * len(batch) if batch.restarts is None else map(np.flatnonzero, batch.split(batch.restarts))
    for group_id, response, cuts in zip(batch.groups.tolist(), batch.split(batch.token_ids), restarts, strict=True):
        prompt, is_new = batch.prompts[group_id], group_id not in prompt_places
        if is_new:
            prompt_places[group_id] = line.append(prompt.token_ids, NOWHERE, prompt.image_inputs)
        first, *later = np.split(response, cuts)
        # The last token predicts nothing, so it is not an input.
        places = line.append(first[:-1], prompt_places[group_id], prompt.image_inputs)
        predictors.append(places[len(prompt.token_ids) - 1 :][: len(first)])
        image_inputs += [
            replace(image_input, places=places[image_input.places]) for image_input in prompt.image_inputs if is_new
        ]
        for context in later:  # Nothing predicts its first token, which is never trained.
            predictors += [np.zeros(1, dtype=int), line.append(context[:-1], NOWHERE)]

    def tensor(values: Array) -> Tensor:
        return to_device(values, device, torch.int64)

    axes = np.concatenate(line.positions, axis=1)
    return Packed(
        input_ids=tensor(np.concatenate(line.token_ids))[None],
        position_ids=tensor(axes[:, None] if any(image_input.grid for image_input in image_inputs) else axes[:1]),
        segments=Segments([len(piece) for piece in line.token_ids], line.keys, device),
        predictors=np.concatenate(predictors)[batch.mask],
        targets=tensor(batch.token_ids[batch.mask]),
        trained=tensor(np.flatnonzero(batch.mask)),
        response_tokens=len(batch.mask),
        image_inputs=image_inputs,
    )
