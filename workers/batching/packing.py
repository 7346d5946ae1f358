"""Pack a micro-batch into one sequence without padding, in which a prompt appears once for all its responses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.batch import Array, Batch, ImageInput
from rollout.models.vision import positions
from rollout.transfer import to_device

NO_CONTEXT = np.arange(0)


class Segments:
    """The attention pattern of a packed sequence: the queries and the keys of each prompt and each response.

    A prompt attends to itself. A response attends to its prompt and to itself, so it has more keys than queries.
    """

    def __init__(
        self, query_lengths: list[int], keys: list[Array], device: torch.device, image_spans: Sequence[range] = ()
    ) -> None:
        self.device, self.keys = device, keys
        self.image_spans = image_spans
        """The indices in the packed sequence of each image's tokens."""
        self.group: Any = None
        """The process group over which the sequence is split, or None without sequence parallelism."""
        self.query_lengths = query_lengths
        self.key_lengths = [len(indices) for indices in keys]
        self.key_index = to_device(np.concatenate(keys), device)
        """The indices in the packed sequence of each segment's keys, one segment after the other."""
        self.query_offsets = to_device(np.cumsum([0, *query_lengths]), device, torch.int32)
        self.key_offsets = to_device(np.cumsum([0, *self.key_lengths]), device, torch.int32)


@dataclass(frozen=True)
class PackedSequence:
    """A micro-batch as one packed sequence, with the indices that map the model's outputs back to its rows."""

    input_ids: Tensor
    position_ids: Tensor
    segments: Segments
    predictors: Array
    """For each trained token in row order, this holds the index in the sequence whose output predicts it."""
    targets: Tensor
    """The ids of the trained tokens, in row order."""
    trained: Tensor
    """The indices of the trained tokens among all `response_tokens`, in row order."""
    response_tokens: int
    """The number of response tokens in the micro-batch, trained or not."""
    image_inputs: list[ImageInput]
    """The images, whose `places` are indices in the packed sequence."""
    local_targets: Tensor | None = None
    """Under sequence parallelism, the indices of this rank's `targets` among those of the full sequence."""
    total_targets: int = 0
    """Under sequence parallelism, the number of targets in the full sequence."""

    def unpack(self, per_target: Tensor) -> Tensor:
        """Turn one value per trained token into one per response token, with zero for the untrained tokens."""
        return per_target.new_zeros(self.response_tokens).index_copy(0, self.trained, per_target)

    def at_predictors(self, per_position: Tensor) -> Tensor:
        """Select, from a tensor with a row for each position of the sequence, the rows that predict trained tokens."""
        return per_position.index_select(0, to_device(self.predictors, per_position.device))


class _SequenceBuilder:
    """A packed sequence under construction, which grows by one segment at a time."""

    def __init__(self) -> None:
        self.token_ids: list[Array] = []
        self.positions: list[Array] = []
        self.keys: list[Array] = []
        self._length = 0

    def append(self, token_ids: Array, context: Array, image_inputs: Sequence[ImageInput] = ()) -> Array:
        """Add a segment that also attends to the indices in `context`, and return the indices of all its keys."""
        indices = np.concatenate([context, np.arange(self._length, self._length + len(token_ids))])
        self._length += len(token_ids)
        if len(token_ids):
            self.token_ids.append(token_ids)
            self.positions.append(positions(len(indices), image_inputs)[:, len(context) :])
            self.keys.append(indices)
        return indices


def pack(batch: Batch, device: torch.device) -> PackedSequence:
    """Pack a micro-batch into one sequence on the device.

    A single row without restarts comes out as its prompt followed by its response, which any attention can run.
    """
    sequence, predictors, image_inputs = _SequenceBuilder(), [], []
    prompt_indices: dict[int, Array] = {}
    restarts = [[]] * len(batch) if batch.restarts is None else map(np.flatnonzero, batch.split(batch.restarts))
    for group_id, response, cuts in zip(batch.groups.tolist(), batch.split(batch.token_ids), restarts, strict=True):
        prompt, is_new_prompt = batch.prompts[group_id], group_id not in prompt_indices
        if is_new_prompt:
            prompt_indices[group_id] = sequence.append(prompt.token_ids, NO_CONTEXT, prompt.image_inputs)
        # An agent may restart its context. Only the part before the first restart attends to the prompt.
        first, *restarted = np.split(response, cuts)
        # The last token predicts nothing, so it is not an input.
        indices = sequence.append(first[:-1], prompt_indices[group_id], prompt.image_inputs)
        predictors.append(indices[len(prompt.token_ids) - 1 :][: len(first)])
        if is_new_prompt:
            image_inputs += [replace(image, places=indices[image.places]) for image in prompt.image_inputs]
        for context in restarted:  # Its first token is never trained, so index 0 stands in for its predictor.
            predictors += [np.zeros(1, dtype=int), sequence.append(context[:-1], NO_CONTEXT)]

    def tensor(values: Array) -> Tensor:
        return to_device(values, device, torch.int64)

    axes = np.concatenate(sequence.positions, axis=1)
    spans = [range(image.places[0], image.places[-1] + 1) for image in image_inputs]
    uses_mrope = any(image.grid for image in image_inputs)
    return PackedSequence(
        input_ids=tensor(np.concatenate(sequence.token_ids))[None],
        position_ids=tensor(axes[:, None] if uses_mrope else axes[:1]),
        segments=Segments([len(segment) for segment in sequence.token_ids], sequence.keys, device, spans),
        predictors=np.concatenate(predictors)[batch.mask],
        targets=tensor(batch.token_ids[batch.mask]),
        trained=tensor(np.flatnonzero(batch.mask)),
        response_tokens=len(batch.mask),
        image_inputs=image_inputs,
    )
