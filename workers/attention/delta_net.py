"""Gated delta nets, the linear attention of Qwen3.5 and Qwen3-Next, over a packed sequence.

A segment continues from its context's recurrent state, and its convolution reads that context's
last tokens. Autograd then adds up what the segments contribute to the context's gradient.
transformers' own functions would let one packed row's state run on into the next.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import ACT2FN

from rollout.transfer import to_device
from workers.attention.ulysses import local_heads, on_full_sequence
from workers.batching.packing import Segments

# A gated delta net in transformers mixes tokens only through these two functions of its module.
CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
CHUNK_TOKENS = 64
DeltaKernel = Callable[[Sequence[Tensor], list[int], Tensor | None], tuple[Tensor, Tensor]]
"""A kernel takes (inputs, the segments' lengths, their initial states), and returns the output and
the final states.

The inputs are query, key, value, log decay and beta, each [tokens, heads, ...], with one segment
after the other.
"""


def fla_delta_kernel(
    inputs: Sequence[Tensor], lengths: list[int], states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run the delta rule with the variable-length kernel of flash-linear-attention."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    output, final_states = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=to_device(offsets.numpy(), inputs[0].device),
        cu_seqlens_cpu=offsets,  # Otherwise the host would wait for the device, to read them.
    )
    return output[0], final_states


def torch_delta_kernel(
    inputs: Sequence[Tensor], lengths: list[int], states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run the delta rule with transformers' reference, on padded batches of similar lengths.

    Padding has no decay and a beta of zero, so it leaves the state as it is.
    """
    from transformers.models.qwen3_next import modeling_qwen3_next

    # The wrapper would use fla, unprobed.
    reference = inspect.unwrap(getattr(modeling_qwen3_next, DELTA_RULE))
    pieces = [tensor.split(lengths) for tensor in inputs]
    initial = None if states is None else states.unbind()
    size_classes = [((length - 1) // CHUNK_TOKENS).bit_length() for length in lengths]
    results: dict[int, tuple[Tensor, Tensor]] = {}
    for size_class in set(size_classes):
        batch = [number for number, own in enumerate(size_classes) if own == size_class]
        padded = [pad_sequence([parts[n] for n in batch], batch_first=True) for parts in pieces]
        output, final = reference(
            *padded,
            initial_state=initial and torch.stack([initial[number] for number in batch]),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        for number, row, state in zip(batch, output.unbind(), final.unbind(), strict=True):
            results[number] = row[: lengths[number]], state
    rows, finals = zip(*(results[number] for number in sorted(results)), strict=True)
    return torch.cat(rows), torch.stack(finals)


def delta_nets(network: nn.Module) -> list[Any]:
    """Return the model's gated delta nets that can be packed."""
    return [
        layer
        for layer in network.modules()
        if type(layer).__name__.endswith("GatedDeltaNet")
        and all(
            hasattr(sys.modules[type(layer).__module__], name) for name in (CONVOLUTION, DELTA_RULE)
        )
    ]


def accept_packed_sequences(network: nn.Module) -> None:
    """Make the model's gated delta nets follow the `segments` of a forward pass.

    A pass without any runs as before.
    """
    for module in {sys.modules[type(layer).__module__] for layer in delta_nets(network)}:
        for name, packed in ((CONVOLUTION, _packed_convolution), (DELTA_RULE, _packed_delta_rule)):
            if not isinstance(stock := getattr(module, name), _Switch):
                setattr(module, name, _Switch(stock, packed))


class _Switch:
    """One of transformers' functions, with the one that replaces it on a packed sequence."""

    def __init__(self, stock: Callable[..., Any], packed: Callable[..., Any]) -> None:
        self.__wrapped__, self._packed = stock, packed

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return (self._packed if "segments" in options else self.__wrapped__)(*inputs, **options)


def _packed_convolution(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    segments: Segments,
    **_: Any,
) -> Tensor:
    """Convolve [1, channels, tokens] causally, each segment after the end of its own context."""
    inputs, outputs = _convolution_indices(segments, weight.shape[-1] - 1)
    weight, bias = local_heads(weight, segments), local_heads(bias, segments)

    def convolve(tokens: Tensor) -> Tensor:
        with_contexts = pad(tokens, (0, 0, 1, 0)).index_select(0, inputs)
        convolved = conv1d(with_contexts.T[None], weight[:, None], bias, groups=len(weight))
        return ACT2FN[activation](convolved[0].T.index_select(0, outputs))

    return on_full_sequence(convolve, segments, hidden[0].T).T[None]


@functools.lru_cache(maxsize=1)  # Every layer asks for the same.
def _convolution_indices(segments: Segments, tail: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the convolution's inputs, and those of its wanted outputs.

    The inputs are taken from the sequence with one zero before it.
    """
    lengths = segments.query_lengths
    inputs = [
        np.pad(keys + 1, (tail, 0))[-tail - size :]
        for keys, size in zip(segments.keys, lengths, strict=True)
    ]
    outputs = np.arange(sum(lengths)) + tail * np.repeat(np.arange(len(lengths)), lengths)
    return to_device(np.concatenate(inputs), segments.device), to_device(outputs, segments.device)


class _Level(NamedTuple):
    """Spans of the sequence that can run at once, as they are equally deep in the prefix tree."""

    lengths: list[int]
    tokens: Tensor
    parents: Tensor | None
    """The index in the level before of the span that each one continues."""


def _packed_delta_rule(
    *heads: Tensor, g: Tensor, beta: Tensor, segments: Segments, delta_kernel: DeltaKernel, **_: Any
) -> tuple[Tensor, None]:
    """Run the delta rule on tensors of [1, tokens, heads, ...], a level of the tree at a time."""
    levels, order = _levels(segments)

    def run(*inputs: Tensor) -> Tensor:
        outputs: list[Tensor] = []
        states: Any = None
        for level in levels:
            initial = None if level.parents is None else states.index_select(0, level.parents)
            parts = [part.index_select(0, level.tokens) for part in inputs]
            output, states = delta_kernel(parts, level.lengths, initial)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, order)

    return on_full_sequence(run, segments, *(tensor[0] for tensor in (*heads, g, beta)))[None], None


@functools.lru_cache(maxsize=1)
def _levels(segments: Segments) -> tuple[list[_Level], Tensor]:
    """Return the levels, and the indices that put their tokens back into the sequence's order."""
    follows = {
        int(keys[-length]): int(keys[-length - 1]) if len(keys) > length else -1
        for keys, length in zip(segments.keys, segments.query_lengths, strict=True)
    }
    # A kernel gives only final states, so a segment is cut wherever another one branches off.
    forks = {index + 1 for index in follows.values()}
    spans: list[list[range]] = []
    parents: list[list[int]] = []
    place_by_last_token = {-1: (-1, 0)}
    for start, end in itertools.pairwise(sorted({*follows, *forks, sum(segments.query_lengths)})):
        parent_depth, parent = place_by_last_token[follows.get(start, start - 1)]
        if (depth := parent_depth + 1) == len(spans):
            spans.append([])
            parents.append([])
        place_by_last_token[end - 1] = depth, len(spans[depth])
        spans[depth].append(range(start, end))
        parents[depth].append(parent)
    tokens = [np.concatenate([np.arange(span.start, span.stop) for span in own]) for own in spans]
    on_device = functools.partial(to_device, device=segments.device)
    levels = [
        _Level(
            list(map(len, spans[depth])),
            on_device(own),
            on_device(parents[depth]) if depth else None,
        )
        for depth, own in enumerate(tokens)
    ]
    return levels, on_device(np.argsort(np.concatenate(tokens)))
