"""Fuse norms, MLPs, rotary embedding and the head's softmax with torch.compile.

Only the number of tokens is a dynamic size, so a function compiles once however the lengths vary.
Its first compiled result is compared with eager execution. After any failure, all functions run
eagerly from the next micro-batch on.
"""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from config.errors import first_line
from config.log import log
from rollout.models.experts import expert_layers
from rollout.models.vision import towers

# Fewer tokens gain nothing, and torch would recompile for a length of one.
MIN_TOKENS = 16
# The head is probed when memory is fullest, so the probe takes only this many of its rows.
PROBED_ROWS = 512
ROTARY = "apply_rotary_pos_emb"
# The largest relative error. In bf16, eager execution rounds after each operation, and a fused
# kernel only once.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05, torch.float16: 0.01}
INDUCTOR_OPTIONS = {
    # Otherwise each rank would start a process per core for a few small kernels.
    "compile_threads": 1,
    "triton.mix_order_reduction": False,  # It recompiles when the length passes a threshold.
}
# One norm class serves several sizes and models, with and without gradients. torch's default allows
# eight variants.
MAX_VARIANTS = 256
Function = Callable[..., Any]


class Compiler:
    """It runs a function compiled once a probe has verified that here, and otherwise eagerly."""

    def __init__(self) -> None:
        self.failure: str | None = None
        """Why compilation was given up, or None while it works."""
        self._tokens = 0
        self._verified: set[Hashable] = set()
        torch._dynamo.config.recompile_limit = max(
            torch._dynamo.config.recompile_limit, MAX_VARIANTS
        )

    @property
    def variants(self) -> int:
        """The number of variants that run compiled.

        A variant is a function with its inputs' shapes and dtypes.
        """
        return len(self._verified)

    def attach(self, network: Any) -> None:
        """Route the text model's norms, MLPs and rotary embedding through this compiler."""
        eager = set(towers(network).modules())
        # Routers and experts have hooks and collectives. gpt-oss calls the module around them an
        # MLP.
        for layer in expert_layers(network):
            eager.update(layer.router.modules() if layer.router else ())
        for module in network.modules():
            forward: Any = type(module).forward
            is_function = isinstance(forward, types.FunctionType)
            if module in eager or hasattr(module, "experts") or not is_function:
                continue
            if type(module).__name__.endswith(("RMSNorm", "MLP")):
                module.forward = functools.partial(self._run_on_all_tokens, forward, module)
            elif ROTARY in forward.__code__.co_names and ROTARY in forward.__globals__:
                rotate = functools.partial(self._run_on_all_tokens, forward.__globals__[ROTARY])
                module.forward = types.MethodType(with_global(forward, ROTARY, rotate), module)

    def begin_micro_batch(self, tokens: int) -> None:
        """Note the next micro-batch's length, and fall back to eager execution after a failure.

        The fallback waits until now because gradient checkpointing must rerun a function the way
        that it first ran.
        """
        self._tokens = tokens
        if self.failure:
            self._verified.clear()

    def run(self, function: Function, eager: Function, tokens: int, *args: Any) -> Any:
        """Return `function(*args)`, compiled if possible.

        `tokens` is the size of the tensors' dynamic dimension. `eager` gives the same result
        without a compiler, and may overwrite its arguments.
        """
        tensors = [value for value in args if isinstance(value, Tensor)]
        dimensions = [_token_dimension(tensor, tokens) for tensor in tensors]
        if tokens < MIN_TOKENS or None in dimensions:
            return eager(*args)
        variant = function, torch.is_grad_enabled(), *(_variant_key(arg, tokens) for arg in args)
        if variant not in self._verified and not self.failure:
            rows = min(tokens, PROBED_ROWS) if set(dimensions) == {0} else tokens
            sample = tuple(
                arg[:rows] if isinstance(arg, Tensor) and rows < tokens else arg for arg in args
            )
            self._probe(variant, function, eager, rows, sample)
        return _call_compiled(function, tokens, args) if variant in self._verified else eager(*args)

    def _run_on_all_tokens(self, function: Function, *args: Any, **options: Any) -> Any:
        if options or torch.compiler.is_compiling():
            return function(*args, **options)
        return self.run(function, function, self._tokens, *args)

    def _probe(
        self,
        variant: Hashable,
        function: Function,
        eager: Function,
        tokens: int,
        args: Sequence[Any],
    ) -> None:
        """Compare a variant's outputs and gradients with eager ones, and record the verdict."""
        try:
            # Gradient checkpointing must not see the tensors that the probe saves for its own
            # backward pass.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                actual = _results(lambda *inputs: _call_compiled(function, tokens, inputs), args)
                expected = _results(eager, args, clone_inputs=True)
            tolerance = max(
                TOLERANCE.get(value.dtype, 0) for value in args if isinstance(value, Tensor)
            )
            if not all(_is_close(*pair, tolerance) for pair in zip(actual, expected, strict=True)):
                raise ValueError("its result differs from eager execution")
            self._verified.add(variant)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # A missing compiler, Triton and the tracer each raise something else.
            self.failure = f"{function.__qualname__}: {first_line(error):.300}"
            log.warning(
                "warning: Training goes on without torch.compile, which is slower. It failed on "
                "%s. Set actor_rollout_ref.actor.use_torch_compile=false to skip the attempt.",
                self.failure.rstrip("."),
            )


@functools.cache
def _compiled(function: Function) -> Function:
    return torch.compile(function, dynamic=False, options=dict(INDUCTOR_OPTIONS))


def _call_compiled(function: Function, tokens: int, args: Sequence[Any]) -> Any:
    for value in args:
        if isinstance(value, Tensor):
            torch._dynamo.maybe_mark_dynamic(value, _token_dimension(value, tokens))
    return _compiled(function)(*args)


def _token_dimension(tensor: Tensor, tokens: int) -> int | None:
    """Return the dimension of size `tokens`, or None if there is not exactly one.

    The last of several dimensions holds features, and is not considered.
    """
    sizes = tensor.shape[:-1] or tensor.shape
    return sizes.index(tokens) if sizes.count(tokens) == 1 else None


def _variant_key(value: Any, tokens: int) -> Any:
    """Return the properties of an argument that tell one compiled variant from another."""
    if isinstance(value, nn.Module):
        return tuple(
            (weight.shape, weight.dtype, weight.requires_grad) for weight in value.parameters()
        )
    if isinstance(value, Tensor):
        dynamic = _token_dimension(value, tokens)
        sizes = tuple(size for dim, size in enumerate(value.shape) if dim != dynamic)
        return sizes, value.dtype, value.requires_grad
    return value if isinstance(value, int | float | None) else type(value)


def _results(function: Function, args: Sequence[Any], clone_inputs: bool = False) -> list[Tensor]:
    """Return the outputs, then the gradients of inputs and weights for a random one of theirs."""

    def detached(tensor: Tensor) -> Tensor:
        leaf = tensor.detach().clone() if clone_inputs else tensor.detach()
        return leaf.requires_grad_(tensor.requires_grad)

    args = tuple(detached(value) if isinstance(value, Tensor) else value for value in args)
    returned = function(*args)
    returned = returned if isinstance(returned, tuple) else (returned,)
    outputs = [output for output in returned if output.is_floating_point()]
    if not (differentiable := [output for output in outputs if output.requires_grad]):
        return outputs
    rng = torch.Generator(outputs[0].device).manual_seed(0)
    grad_outputs = [torch.empty_like(output).normal_(generator=rng) for output in differentiable]
    inputs = [
        tensor
        for value in args
        for tensor in (value.parameters() if isinstance(value, nn.Module) else [value])
        if isinstance(tensor, Tensor) and tensor.requires_grad
    ]
    gradients = torch.autograd.grad(differentiable, inputs, grad_outputs, materialize_grads=True)
    return [*(output.detach() for output in outputs), *gradients]


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compare by relative error.

    An expected result that is not finite passes, as it is no fault of the compiler.
    """
    error, norm = (
        torch.linalg.vector_norm(tensor, dtype=torch.float32)
        for tensor in (actual - expected, expected)
    )
    return bool(error <= tolerance * norm) or not norm.isfinite()


def with_global(function: types.FunctionType, name: str, value: Any) -> types.FunctionType:
    """Return a copy of a function with one global replaced.

    Patching its module would affect every other model.
    """
    names = function.__globals__ | {name: value}
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
