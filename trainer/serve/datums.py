"""Read and check the datums of a pass, with the inputs of its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tinker.proto import tinker_public_pb2 as pb

from config.errors import UserError, suggestion
from tandem_internal.session_values import Array
from trainer.serve.offer import Offer
from trainer.serve.stability import TOP_LOG_PROBS, FindKept, top_columns
from trainer.serve.tensors import ONLY_TEXT, Tensor, array_of

TARGETS = "target_tokens"
STABLE_REINFORCE = "stable_reinforce"
MOST_DATUMS = 1024
"""The SDK cuts a larger batch into several requests."""
BYTES_PER_CELL = 12
"""A token id and a float."""
CLIP = ("clip_low_threshold", "clip_high_threshold")
OF_RL = ("logprobs", "advantages")
COLUMN_NAMES = {"logprobs": "sampler_log_probs"}


class Loss(NamedTuple):
    """What a loss of the SDK reads, and its name in a session."""

    name: str
    inputs: tuple[str, ...] = OF_RL
    options: tuple[str, ...] = ()
    optional_inputs: tuple[str, ...] = ()


# A request reaches no loss but these, and so no function of a plugin.
LOSSES = {
    "cross_entropy": Loss("cross_entropy", inputs=("weights",)),
    "importance_sampling": Loss("importance_sampling"),
    "ppo": Loss("ppo", options=CLIP),
    "cispo": Loss("cispo", options=CLIP),
    "gspo": Loss("gspo", options=CLIP, optional_inputs=("sequence_ratio_mask",)),
    "dro": Loss("dro", options=("beta",)),
    STABLE_REINFORCE: Loss("score_centering", options=CLIP),
}


@dataclass(frozen=True)
class Datum:
    """Input `i` is scored on `targets[i]`, which need not be the next input."""

    inputs: Array
    targets: Array
    columns: dict[str, Array]
    """The inputs of the loss, under a session's names."""


@dataclass(frozen=True)
class Pass:
    loss: str
    options: dict[str, float]
    datums: list[Datum]
    size: int
    """The bytes that its arrays take at most."""


def read_pass(
    request: pb.ForwardBackwardRequest,
    offer: Offer,
    find_kept: FindKept,
    require_room: Callable[[int], None],
) -> Pass:
    """Return a request's contents. `require_room` is asked before sparse tensors are expanded."""
    loss = _loss_of(request)
    options = _options_of(request, loss)
    if not 0 < len(request.data) <= MOST_DATUMS:
        raise UserError(f"A request needs 1 to {MOST_DATUMS} datums, not {len(request.data)}.")
    given = [_read(datum, f"Datum {i}", loss, offer) for i, datum in enumerate(request.data)]
    width = max(tensors[TARGETS].width for _, tensors in given)
    if is_centered := request.loss_fn == STABLE_REINFORCE:
        width += TOP_LOG_PROBS
    size = sum(len(inputs) for inputs, _ in given) * (width + 1) * BYTES_PER_CELL
    require_room(size)
    datums = []
    for (inputs, tensors), message in zip(given, request.data, strict=True):
        targets = tensors.pop(TARGETS).dense()
        columns = {COLUMN_NAMES.get(name, name): one.dense() for name, one in tensors.items()}
        if is_centered:
            spans = message.loss_fn_input_spans
            columns |= top_columns(spans, targets, columns["advantages"], find_kept)
        datums.append(Datum(inputs, targets, columns))
    return Pass(loss.name, options, datums, size)


def _loss_of(request: pb.ForwardBackwardRequest) -> Loss:
    if request.head_losses:
        raise UserError("This server has no output heads. Leave out head_losses.")
    if (name := request.loss_fn) not in LOSSES:
        raise UserError(
            f"This server has no loss {name!r:.60}.{suggestion(name[:60], LOSSES)} It has "
            f"{', '.join(LOSSES)}. For any other, use forward_backward_custom."
        )
    return LOSSES[name]


def _options_of(request: pb.ForwardBackwardRequest, loss: Loss) -> dict[str, float]:
    options = dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        options[name] = np.nan if value.HasField("text") else value.number
    for name, number in options.items():
        if name not in loss.options:
            raise UserError(
                f"On this server, {request.loss_fn} has no option {name!r:.60}. It takes "
                f"{', '.join(loss.options) or 'none'}."
            )
        if np.isnan(number):
            raise UserError(f"{name} in loss_fn_config must be a number.")
    return options


def _read(datum: pb.Datum, title: str, loss: Loss, offer: Offer) -> tuple[Array, dict[str, Tensor]]:
    inputs = _inputs_of(datum, f"{title}: model_input", offer)
    needed, given = (TARGETS, *loss.inputs), datum.loss_fn_inputs
    if not set(needed) <= set(given) <= {*needed, *loss.optional_inputs}:
        optional = "".join(f", and may have {name}" for name in loss.optional_inputs)
        raise UserError(
            f"{title} has the loss_fn_inputs {sorted(given)!r:.200}. For this loss it needs "
            f"exactly {', '.join(needed)}{optional}."
        )
    tensors = {name: Tensor.of_proto(f"{title}: {name}", given[name]) for name in given}
    targets = tensors[TARGETS]
    offer.require_tokens(targets.name, targets.values)
    offer.require_width(targets.name, targets.width)
    shape = (len(inputs), *(targets.shape[1:] if loss.name == "cross_entropy" else ()))
    for tensor in tensors.values():
        if tensor.shape != shape:
            raise UserError(
                f"{tensor.name} has the shape {tensor.shape}. With {len(inputs)} input tokens and "
                f"this loss, it must be {shape}."
            )
    return inputs, tensors


def _inputs_of(datum: pb.Datum, title: str, offer: Offer) -> Array:
    for chunk in datum.model_input:
        if not chunk.HasField("encoded_text"):
            kinds = [field.name for field, _ in chunk.ListFields()]
            raise UserError(ONLY_TEXT.format(kinds[0] if kinds else "unknown"))
    data = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    inputs = array_of(title, data, np.int32)
    offer.require_length(title, len(inputs))
    offer.require_tokens(title, inputs)
    return inputs
