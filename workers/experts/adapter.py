"""LoRA on the stacked matrices of fused experts and on routers, as in peft's `target_parameters`.

peft's own layer would add the adapter to the weights in every forward pass, and compute a gradient
as large as those. So peft gives the shapes, the scaling, the initial values and the file, and these
classes apply the two matrices.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workers.experts.grouped import run_experts
from workers.runtime.rounding import round_without_bias

ADAPTER_NAME = "default"
SIDES = ("lora_A", "lora_B")


class MatrixAdapter:
    """The adapter of a module's plain matrix, which is a router's weight.

    peft's `all-linear` includes routers, although they are no linear layers.
    """

    def __init__(self, wrapper_name: str, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.module = wrapper.get_base_layer()
        self.module_name = wrapper_name.replace(".base_layer", "")
        self._name = wrapper.parameter_name
        self._scaling = wrapper.scaling[ADAPTER_NAME]
        self.target = f"{self.module_name}.{self._name}"

    @property
    def is_attached(self) -> bool:
        return self._name in getattr(self.module, "lora_A", ())

    def attach(self, down: Tensor, up: Tensor) -> None:
        """Give the module these matrices, which are in peft's layout."""
        module = self.module
        if not hasattr(module, "lora_scaling"):
            module.lora_A = nn.ParameterDict()
            module.lora_B = nn.ParameterDict()
            module.lora_scaling = {}
            module.forward = self._adapted_forward()
        module.lora_A[self._name] = nn.Parameter(down.detach())
        module.lora_B[self._name] = nn.Parameter(up.detach())
        self.enable(True)

    def enable(self, is_enabled: bool) -> None:
        self.module.lora_scaling[self._name] = self._scaling if is_enabled else 0

    def matrix(self, side: str) -> Tensor:
        return getattr(self.module, side)[self._name]

    @staticmethod
    def in_peft_layout(side: str, matrix: Tensor) -> Tensor:
        return matrix

    def merge_into(self, tensors: dict[str, Tensor]) -> None:
        """Replace the weight and the two matrices by their sum, if `tensors` has them."""
        if (base := tensors.get(self.target)) is not None:
            down, up = (tensors.pop(f"{self.module_name}.{side}.{self._name}") for side in SIDES)
            merged = self._merged(base, down.to(base.dtype), up.to(base.dtype))
            tensors[self.target] = merged.detach()

    def _adapted_forward(self) -> Callable[..., Any]:
        return functools.partial(self._route, self.module.forward)

    def _route(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Run the router on the weight that the engine has, so both choose the same experts."""
        if not self.module.lora_scaling[self._name]:
            return forward(*args, **options)
        # An attribute of the instance hides the parameter, which FSDP manages, without replacing
        # it.
        vars(self.module)["weight"] = self._merged(self.module.weight, *map(self.matrix, SIDES))
        try:
            return forward(*args, **options)
        finally:
            del vars(self.module)["weight"]

    def _merged(self, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """Return the rounded sum, with the gradient of the exact one."""
        down, up = (matrix.to(base.dtype).float() for matrix in (down, up))
        exact = torch.addmm(base.float(), up, down, alpha=self._scaling)
        rounded = round_without_bias(exact.detach(), base.dtype, self.target)
        return rounded + (exact - exact.detach()).to(base.dtype)


class ExpertAdapter(MatrixAdapter):
    """The adapter of fused experts. Its matrices are stacked by expert, as the weights are."""

    def attach(self, down: Tensor, up: Tensor) -> None:
        up = up.unflatten(1, (-1, self.wrapper.num_experts)).permute(2, 0, 1).contiguous()
        super().attach(down.unflatten(0, (self.wrapper.num_experts, -1)), up)

    @staticmethod
    def in_peft_layout(side: str, matrix: Tensor) -> Tensor:
        if side == "lora_A":
            return matrix.flatten(0, 1)
        return matrix.permute(1, 2, 0).flatten(1).contiguous()

    def _adapted_forward(self) -> Callable[..., Any]:
        return functools.partial(run_experts, self.module)

    def _merged(self, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
        left, right = (down.mT, up.mT) if self.module.is_transposed else (up, down)
        merged = torch.empty_like(base)
        # All experts of a layer together would take gigabytes in fp32.
        for number, matrices in enumerate(zip(base, left, right, strict=True)):
            exact = torch.addmm(*(matrix.float() for matrix in matrices), alpha=self._scaling)
            merged[number] = round_without_bias(exact, base.dtype, f"{self.target}.{number}")
        return merged
