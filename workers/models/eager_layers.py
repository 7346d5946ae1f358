"""Llama's layers with backward passes of their own, for a CPU that runs without torch.compile.

They make fewer passes over memory than autograd does, and save about half as much for the backward
pass. Most families copy these layers from Llama. A layer whose code differs in any way runs as it
is.
"""

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from workers.models.gradients import linear_gradient, running_gradient
from workers.runtime.compilation import ROTARY, with_global

aten: Any = torch.ops.aten


def use_eager_layers(network: Any) -> None:
    """Replace the forward method of each layer that has a counterpart here."""
    for module in network.modules():
        kind, forward = type(module), type(module).forward
        if kind is nn.Linear and module.weight.requires_grad:
            module.forward = functools.partial(_linear, module)
        elif kind is nn.Embedding and module.weight.requires_grad:
            module.forward = functools.partial(_embedding, module)
        elif _same_code(forward, llama.LlamaRMSNorm.forward):
            module.forward = functools.partial(_rms_norm, module)
        elif _same_code(forward, llama.LlamaMLP.forward) and _is_plain_swiglu(module):
            module.forward = functools.partial(_mlp, module)
        elif _uses_llamas_rotary(forward):
            module.forward = types.MethodType(with_global(forward, ROTARY, _rotary), module)


def _same_code(function: Any, reference: Any) -> bool:
    """Return whether two functions have the same instructions, whatever their docstrings say."""

    def instructions(function: types.FunctionType) -> tuple[Any, ...]:
        code = function.__code__
        constants = [constant for constant in code.co_consts if not isinstance(constant, str)]
        return code.co_code, code.co_names, constants, function.__defaults__

    are_functions = all(isinstance(one, types.FunctionType) for one in (function, reference))
    return are_functions and instructions(function) == instructions(reference)


def _is_plain_swiglu(mlp: Any) -> bool:
    is_plain = type(mlp.down_proj) is nn.Linear and mlp.down_proj.bias is None
    return is_plain and isinstance(mlp.act_fn, nn.SiLU | SiLUActivation)


def _uses_llamas_rotary(forward: Any) -> bool:
    if not isinstance(forward, types.FunctionType) or ROTARY not in forward.__code__.co_names:
        return False
    return all(
        _same_code(forward.__globals__.get(name), getattr(llama, name))
        for name in (ROTARY, "rotate_half")
    )


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return _Linear.apply(inputs, layer.weight, layer.bias)


def _embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    return _Embedding.apply(ids, layer.weight, layer.padding_idx)


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    return _RmsNorm.apply(hidden_states, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    return _GatedLinear.apply(mlp.gate_proj(x), mlp.up_proj(x), mlp.down_proj.weight)


def _rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return _Rotation.apply(q, cos, sin), _Rotation.apply(k, cos, sin)


# These keep a weight on `ctx`, because gradient checkpointing would hand back a copy that lacks its
# running gradient.
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(inputs)
        # Callers may change it in place, unlike a view.
        output = inputs.new_empty(*inputs.shape[:-1], len(weight))
        rows, flat = inputs.reshape(-1, inputs.shape[-1]), output.view(-1, len(weight))
        if bias is None:
            torch.mm(rows, weight.T, out=flat)
        else:
            torch.addmm(bias, rows, weight.T, out=flat)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [inputs], needs = ctx.saved_tensors, ctx.needs_input_grad
        grad = grads[0].reshape(-1, len(ctx.weight))
        return (
            (grad @ ctx.weight).view(inputs.shape) if needs[0] else None,
            linear_gradient(ctx.weight, grad, inputs) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.ids = ids.flatten()
        ctx.weight = weight
        ctx.padding_id = -1 if padding_id is None else padding_id
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = grads[0].reshape(len(ctx.ids), -1)
        if (total := running_gradient(ctx.weight)) is None:
            dense = aten.embedding_dense_backward(
                grad, ctx.ids, len(ctx.weight), ctx.padding_id, False
            )
            return None, dense, None
        learns = ctx.ids != ctx.padding_id
        total.index_add_(0, ctx.ids[learns], grad[learns])
        return None, None, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norm.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return weight * (inputs * scale).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Use LayerNorm's fused kernel with a mean of zero, and add back its term for the mean."""
        inputs, weight, scale = (tensor.float() for tensor in ctx.saved_tensors)
        grad, wanted = grads[0].float(), [True, ctx.needs_input_grad[1], False]
        grad_inputs, grad_weight, _ = aten.native_layer_norm_backward(
            grad, inputs, [len(weight)], torch.zeros_like(scale), scale, weight, None, wanted
        )
        return grad_inputs.add_((grad @ weight)[..., None] * scale / len(weight)), grad_weight, None


class _GatedLinear(torch.autograd.Function):
    """The second half of SwiGLU.

    The backward pass computes the activation again, which is cheaper than saving it.
    """

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(gate, up)
        output = gate.new_empty(*gate.shape[:-1], len(weight))
        gated = functional.silu(gate).mul_(up).flatten(0, -2)
        torch.mm(gated, weight.T, out=output.view(-1, len(weight)))
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        activation = functional.silu(gate)
        grad_weight = None
        if ctx.needs_input_grad[2]:
            grad_weight = linear_gradient(ctx.weight, grads[0], activation * up)
        grad = grads[0] @ ctx.weight
        grad_up = activation.mul_(grad)
        grad_gate = aten.silu_backward.grad_input(grad.mul_(up), gate, grad_input=grad)
        return grad_gate, grad_up, grad_weight


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        sin_first, sin_second = sin.chunk(2, -1)
        return _rotated(heads, cos, -sin_first, sin_second)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        sin_first, sin_second = sin.chunk(2, -1)
        return _rotated(grads[0], cos, sin_second, -sin_first), None, None


def _rotated(heads: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor) -> Tensor:
    """Scale each half of a head by `cos`, and add the other half times that half's factor."""
    output = heads * cos
    (first, second), (first_output, second_output) = heads.chunk(2, -1), output.chunk(2, -1)
    first_output.addcmul_(second, into_first)
    second_output.addcmul_(first, into_second)
    return output
