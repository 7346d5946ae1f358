"""A frozen linear layer whose weight is stored in bitsandbytes' 4-bit NormalFloat (NF4).

A weight's codes and scales lie in one flat tensor of bytes. FSDP shards, gathers and offloads that
like any other parameter, and its mixed precision leaves it alone, since it is no float.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from config.errors import UserError, first_line

BLOCK = 64
"""The weights that share one scale."""
CODE_BYTES, SCALE_BYTES = BLOCK // 2, torch.float32.itemsize
BYTES_PER_WEIGHT = (CODE_BYTES + SCALE_BYTES) / BLOCK


def bitsandbytes() -> Any:
    """Return bitsandbytes' functional API, which unlike its layers never repacks a weight."""
    try:
        import bitsandbytes.functional
    except ImportError as error:
        raise UserError(
            f"4-bit weights need bitsandbytes, which cannot be imported ({first_line(error)}). "
            "Install the extra `qlora`, or run `pip install bitsandbytes`, on every node."
        ) from None
    return bitsandbytes.functional


def quantize(weight: Tensor) -> Tensor:
    """Return a weight's codes and then its scales, as bytes."""
    # Whole blocks keep the scales aligned. Zeros change no block's scale.
    padded = functional.pad(weight.flatten(), (0, -weight.numel() % BLOCK))
    codes, state = bitsandbytes().quantize_4bit(padded, blocksize=BLOCK, quant_type="nf4")
    return torch.cat([codes.flatten(), state.absmax.view(torch.uint8)])


def dequantize(packed: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Return the weight that the result of `quantize` stands for."""
    library = bitsandbytes()
    blocks = len(packed) // (CODE_BYTES + SCALE_BYTES)
    codes, scales = packed.split([blocks * CODE_BYTES, blocks * SCALE_BYTES])
    state = library.QuantState(
        scales.view(torch.float32), (blocks, BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=dtype
    )
    return library.dequantize_4bit(codes, state).flatten()[: math.prod(shape)].view(shape)


# This is an operator because torch.compile must not look inside. It would dequantize only once, and
# keep the result for the backward pass.
@torch.library.custom_op("tandem::nf4_product", mutates_args=())
def _product(inputs: Tensor, packed: Tensor, shape: list[int], is_backward: bool) -> Tensor:
    weight = dequantize(packed, shape, inputs.dtype)
    return inputs @ (weight if is_backward else weight.T)


@_product.register_fake
def _empty_product(inputs: Tensor, packed: Tensor, shape: list[int], is_backward: bool) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], shape[1] if is_backward else shape[0])


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, ctx.shape, ctx.is_backward = inputs
    ctx.save_for_backward(packed)


def _input_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    [packed] = ctx.saved_tensors
    return _product(grad, packed, ctx.shape, not ctx.is_backward), None, None, None


_product.register_autograd(_input_gradient, setup_context=_save_packed)


class Nf4Linear(nn.Module):
    """What `convert` turns a linear layer into. Each pass dequantizes the weight, and drops it."""

    packed: Tensor
    down: Tensor | None
    up: Tensor | None
    """With `down`, the factors of a frozen low-rank term that is added to the 4-bit weight."""
    bias: Tensor | None
    weight_shape: list[int]
    weight_dtype: torch.dtype
    is_transposed_in_files: bool

    @staticmethod
    def convert(
        layer: Any,
        dtype: torch.dtype,
        device: torch.device,
        factors: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Quantize a loaded Linear or Conv1D on `device`, in place, since others refer to it.

        The product of `factors`, down and up, is a part of the weight that is kept unquantized.
        """
        is_transposed, home = not isinstance(layer, nn.Linear), layer.weight.device
        weight = layer.weight.detach().to(device, torch.float32)
        weight = weight.T if is_transposed else weight
        del layer.weight
        layer.__class__ = Nf4Linear
        layer.weight_shape, layer.weight_dtype = list(weight.shape), dtype
        layer.is_transposed_in_files = is_transposed
        layer.down = layer.up = None
        if factors:
            down, up = (factor.to(device, torch.float32) for factor in factors)
            weight = torch.addmm(weight, up, down, alpha=-1)
            layer.down, layer.up = (nn.Parameter(one.to(home, dtype), False) for one in factors)
        layer.packed = nn.Parameter(quantize(weight).to(home), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _product(inputs, self.packed, self.weight_shape, False)
        if self.down is not None and self.up is not None:
            outputs = outputs + inputs @ self.down.T @ self.up.T
        return outputs if self.bias is None else outputs + self.bias

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, for a model that reads it without calling the layer."""
        return self.weight_from(self.packed, self.down, self.up)

    def weight_from(self, packed: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
        """Return the weight that the original layer would hold, given the unsharded parameters."""
        if down is None or up is None:
            weight = dequantize(packed, self.weight_shape, self.weight_dtype)
        else:
            exact = dequantize(packed, self.weight_shape, torch.float32)
            weight = exact.addmm_(up.float(), down.float()).to(self.weight_dtype)
        return weight.T if self.is_transposed_in_files else weight


def nf4_layers(network: nn.Module) -> list[Nf4Linear]:
    return [layer for layer in network.modules() if isinstance(layer, Nf4Linear)]


def dequantized(network: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return some unsharded tensors of a model, with a plain weight for each 4-bit layer."""
    plain = dict(tensors)
    for name in tensors:
        path, _, kind = name.rpartition(".")
        if kind == "packed" and isinstance(layer := network.get_submodule(path), Nf4Linear):
            factors = (plain.pop(f"{path}.{side}", None) for side in ("down", "up"))
            plain[f"{path}.weight"] = layer.weight_from(plain.pop(name), *factors)
    return plain
