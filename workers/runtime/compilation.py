"""Fuse a model's elementwise work with torch.compile: norms, MLPs, rotary embedding and the head's softmax.

Only the number of tokens is a dynamic size, so a part compiles once however the lengths vary. Its first compiled
result is compared with eager execution. After any failure, all parts run eagerly from the next micro-batch on.
"""

import functools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from config.errors import first_line
from rollout.models.vision import vision_tower

log = logging.getLogger("tandem")
# Fewer tokens gain nothing, and torch would compile anew for a length of one.
FEWEST_TOKENS = 16
# The head is probed when memory is fullest, so only on this many of its rows.
PROBED_ROWS = 512
ROTARY = "apply_rotary_pos_emb"
# As a share of the norm. In bf16, eager execution rounds after each operation, and a fused kernel only once.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}
INDUCTOR_OPTIONS = {
    "compile_threads": 1,  # Otherwise each rank would start a process per core for a few small kernels.
    "triton.mix_order_reduction": False,  # It compiles anew when the length passes a threshold.
}
# One norm class serves several sizes and models, with and without gradients. torch's default allows eight variants.
MOST_VARIANTS = 256


class Compiler:
    """Runs functions compiled where that has proved right on this device, and eagerly otherwise."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._tokens = 0
        self._passed: set[tuple[Any, ...]] = set()
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_VARIANTS)

    @property
    def variants(self) -> int:
        """How many combinations of a function and its inputs' form run compiled."""
        return len(self._passed)

    def attach(self, network: Any) -> None:
        """Route the text model's norms, MLPs and rotary embedding through this compiler."""
        tower = set((vision_tower(network) or nn.Module()).modules())
        for module in network.modules():
            forward: Any = type(module).forward
            if module in tower or not isinstance(forward, types.FunctionType):
                continue
            if type(module).__name__.endswith(("RMSNorm", "MLP")):
                module.forward = functools.partial(self._run_on_all_tokens, forward, module)
            elif ROTARY in forward.__code__.co_names and ROTARY in forward.__globals__:
                rotate = functools.partial(self._run_on_all_tokens, forward.__globals__[ROTARY])
                module.forward = types.MethodType(_with_global(forward, ROTARY, rotate), module)

    def begin_micro_batch(self, tokens: int) -> None:
        """Within a micro-batch a part must not change its way, since gradient checkpointing runs it twice."""
        self._tokens = tokens
        if self.failure:
            self._passed.clear()

    def run(self, function: Callable[..., Any], eager: Callable[..., Any], tokens: int, *args: Any) -> Any:
        """`eager` gives the result of `function` without a compiler, and may overwrite its arguments."""
        tensors = [value for value in args if isinstance(value, Tensor)]
        dimensions = [_token_dimension(tensor, tokens) for tensor in tensors]
        if tokens < FEWEST_TOKENS or None in dimensions:
            return eager(*args)
        variant = (function, torch.is_grad_enabled(), *(_form(value, tokens) for value in args))
        if variant not in self._passed and not self.failure:
            rows = min(tokens, PROBED_ROWS) if set(dimensions) == {0} else tokens
            sample = tuple(one[:rows] if isinstance(one, Tensor) and rows < tokens else one for one in args)
            self._probe(variant, function, eager, rows, sample)
        return _call_compiled(function, tokens, args) if variant in self._passed else eager(*args)

    def _run_on_all_tokens(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if options or torch.compiler.is_compiling():
            return function(*args, **options)
        return self.run(function, function, self._tokens, *args)

    def _probe(
        self,
        variant: tuple[Any, ...],
        function: Callable[..., Any],
        eager: Callable[..., Any],
        tokens: int,
        args: tuple[Any, ...],
    ) -> None:
        try:
            # What these trials save for their backward pass must not count towards a checkpointed block's.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                found = _results(lambda *own: _call_compiled(function, tokens, own), args, copies=False)
                expected = _results(eager, args, copies=True)
            tolerance = max(TOLERANCE.get(value.dtype, 0) for value in args if isinstance(value, Tensor))
            if not all(_is_close(*pair, tolerance) for pair in zip(found, expected, strict=True)):
                raise ValueError("its result differs from eager execution")
            self._passed.add(variant)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A missing compiler, Triton and the tracer each raise something else.
            self.failure = f"{function.__qualname__}: {first_line(error):.300}"
            log.warning(
                "warning: Training goes on without torch.compile, which is slower. It failed on %s. "
                "actor_rollout_ref.actor.use_torch_compile=false saves the attempt.",
                self.failure.rstrip("."),
            )


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, options=dict(INDUCTOR_OPTIONS))


def _call_compiled(function: Callable[..., Any], tokens: int, args: tuple[Any, ...]) -> Any:
    for value in args:
        if isinstance(value, Tensor):
            torch._dynamo.maybe_mark_dynamic(value, _token_dimension(value, tokens))
    return _compiled(function)(*args)


def _token_dimension(tensor: Tensor, tokens: int) -> int | None:
    """None unless exactly one dimension can be it. The last of several holds features."""
    sizes = tensor.shape[:-1] or tensor.shape
    return sizes.index(tokens) if sizes.count(tokens) == 1 else None


def _form(value: Any, tokens: int) -> Any:
    """What tells one compiled variant from another."""
    if isinstance(value, nn.Module):
        return tuple((weight.shape, weight.dtype, weight.requires_grad) for weight in value.parameters())
    if isinstance(value, Tensor):
        varying = _token_dimension(value, tokens)
        return tuple(size for at, size in enumerate(value.shape) if at != varying), value.dtype, value.requires_grad
    return value if isinstance(value, int | float | None) else type(value)


def _results(function: Callable[..., Any], args: tuple[Any, ...], copies: bool) -> list[Tensor]:
    """The outputs and, from a random upstream gradient, the gradients of the inputs and weights."""

    def detached(tensor: Tensor) -> Tensor:
        return (tensor.detach().clone() if copies else tensor.detach()).requires_grad_(tensor.requires_grad)

    args = tuple(detached(value) if isinstance(value, Tensor) else value for value in args)
    returned = function(*args)
    outputs = [one for one in (returned if isinstance(returned, tuple) else [returned]) if one.is_floating_point()]
    if not (differentiable := [output for output in outputs if output.requires_grad]):
        return outputs
    random = torch.Generator(outputs[0].device).manual_seed(0)
    upstream = [torch.empty_like(output).normal_(generator=random) for output in differentiable]
    inputs = [tensor for tensor in _tensors_of(args) if tensor.requires_grad]
    gradients = torch.autograd.grad(differentiable, inputs, upstream, materialize_grads=True)
    return [*(output.detach() for output in outputs), *gradients]


def _tensors_of(args: tuple[Any, ...]) -> Iterator[Tensor]:
    for value in args:
        if isinstance(value, nn.Module):
            yield from value.parameters()
        elif isinstance(value, Tensor):
            yield value


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Inputs that are not finite are no fault of the compiler's."""
    error, size = (torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in (found - expected, expected))
    return bool(error <= tolerance * size) or not size.isfinite()


def _with_global(function: types.FunctionType, name: str, value: Any) -> types.FunctionType:
    """A copy in which one global name means something else. Patching its module would reach every other model."""
    names = function.__globals__ | {name: value}
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
